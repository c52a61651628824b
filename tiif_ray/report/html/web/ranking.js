// The headline, the ranking, the confirmation, the leaderboard and the comparison of suites.

function renderSummary(suite) {
  const facts = [
    suite.name, suite.judge ?? "no judge",
    formatCount(suite.model_count, "model"), formatCount(suite.prompt_count, "prompt"),
  ];
  const { says_yes, ocr_reads, floor } = suite.controls;
  const warnings = [
    suite.incomplete_count > 0 && `Results are missing for ${formatCount(suite.incomplete_count, "model")}. ` +
      (suite.allow_partial ? "Their scores average the available verdicts." : "Incomplete scores are omitted."),
    (says_yes === false || ocr_reads === false || floor > 0.5) &&
      "The judge or the OCR engine failed a sanity check: see the notes under the ranking.",
  ];
  return [
    h("p.muted", facts.join(" · ")), h("h1", renderName(getTitle(suite))),
    suite.headline.map((sentence, index) => h(index ? "p.lead.secondary" : "p.lead", sentence)),
    warnings.map((warning) => warning && h("p.notice", warning)),
  ];
}

// A complete confirmation overrides the selection that preceded it.
function getTitle(suite) {
  const confirmation = DATA.suites[suite.confirmation_index];
  if (confirmation?.complete && confirmation.winner) return `After confirmation: ${getTitle(confirmation)}`;
  if (!suite.winner) return suite.hasJudge ? "No overall score yet" : "Scorer results, without a judge";
  const { model, score, candidate_count: candidateCount, best_set: bestSet } = suite.winner;
  const leader = suite.rankedModels.find((each) => each.versus_published);
  if (leader) return `${leader.name} ranks ${leader.ranking.rank} of ${suite.ranking.length} on the leaderboard`;
  if (candidateCount === 1) return `${model} scores ${formatPercent(score)}`;
  const tiedCount = suite.ranking.filter((row) => row.tied_with_best).length - 1;
  if (tiedCount > 0) return `${model} leads, tied with ${formatCount(tiedCount, "other model")}`;
  if (bestSet.length > 1) return `${model} leads`; // The race dropped models that it cannot rule out.
  const qualifier = suite.allow_partial ? " on partial scores" : " of those finished";
  return `${model} is best${suite.incomplete_count ? qualifier : ""}`;
}

function renderRankingSection(suite, models) {
  const others = suite.others.map((other) => `${other.suite} by ${other.judge}`).join("; ");
  const notes = [...suite.notes, others && `Also in this run directory, with --suite and --judge: ${others}.`];
  const noteList = notes.some(Boolean) && h("ul.notes", notes.map((note) => note && h("li", note)));
  const hint = [
    suite.lengths.length > 1 ? "In percent, with 95% intervals. Score averages the lengths." : "In percent.",
    suite.ranking.length > 1 &&
      "The best set holds the models that cannot be distinguished from the best, allowing for all comparisons. " +
      "The first row's interval is adjusted for its selection.",
    "Click a score for its examples.",
  ];
  const scorerColumns = [...createMetricColumns(suite, getAuxiliaryMetrics(suite)), ...createCaveatColumns(models)];
  return [
    renderConfirmation(suite),
    suite.hasJudge
      ? renderPanel("Ranking", hint, renderRankingTable("Ranking", suite, models), noteList)
      : renderPanel("Scorers", [...describeScorers(suite), "Without a judge, no model is ranked: sort by a column."],
        renderTable("Scorers", models, [createModelColumn(suite), ...scorerColumns]), noteList),
    renderLeaderboard(suite, models),
    DATA.comparison?.correlations.some((row) => row.models > 0) && renderSuiteComparison(suite, DATA.comparison),
  ];
}

function renderRankingTable(name, suite, models) {
  const createScoreColumns = (group, getScores, scope) =>
    suite.lengths.map((length) => ({
      group: capitalize(group), label: length, getValue: (model) => getScores(model)[length],
      render: (model) => [formatPercent(getScores(model)[length]), renderBounds(getScores(model.intervals)[length])],
      getAction: (model) => () => openExamples(suite, { model: model.name, length, scope }),
    }));
  const getEstimate = (model) => [model.mean.score, (model.ranking ?? model.mean).interval];
  const groups = Object.keys(suite.models[0]?.groups ?? {});
  return renderTable(name, models, [
    {
      label: "Rank", alignLeft: true, ascending: true, getValue: (model) => model.ranking?.order,
      render: ({ ranking }) => [
        ranking?.rank ?? MISSING, suite.ranking.length > 1 && ranking?.tied_with_best && h("span.tag.best", "best set"),
      ],
    },
    createModelColumn(suite),
    {
      label: "Score", getValue: (model) => model.mean.score,
      render: (model) => [h("strong", formatPercent(model.mean.score)), renderBounds(getEstimate(model)[1], 1)],
      getAction: (model) => () => openExamples(suite, { model: model.name }),
    },
    createIntervalColumn(models, getEstimate),
    ...(suite.lengths.length > 1 ? createScoreColumns("overall", (scores) => scores.overall) : []),
    ...groups.flatMap((group) => createScoreColumns(group, (scores) => scores.groups[group], `group: ${group}`)),
    ...createCaveatColumns(models),
  ]);
}

// A long caveat shows its first clause, and expands to the rest.
function createCaveatColumns(models) {
  const render = (model) => model.caveats.map((caveat) => {
    const [firstClause, ...rest] = caveat.split(": ");
    return rest.length && caveat.length > 80
      ? h("details", h("summary.warn", firstClause), rest.join(": "))
      : h("p.warn", caveat);
  });
  const column = { label: "Caveats", alignLeft: true, className: "wrap", render };
  return models.some((model) => model.caveats.length) ? [column] : [];
}

function renderConfirmation(suite) {
  const confirmation = DATA.suites[suite.confirmation_index];
  const models = confirmation ? getVisibleModels(confirmation) : [];
  const hint = confirmation && [
    `The top models, evaluated again on items that did not select them: ${confirmation.suite},`,
    `judged by ${confirmation.judge}. The suite menu opens these results in full.`,
  ];
  return models.length > 0 && renderPanel("Confirmation", hint, renderRankingTable("Confirmation", confirmation, models));
}

function renderLeaderboard(suite, visibleModels) {
  const models = visibleModels.filter((model) => model.versus_published);
  if (!models.length) return null;
  const table = bindContent(h("div"), () => {
    const model = models.find(({ name }) => name === getParam("leaderboard.model")) ?? models[0];
    const rows = suite.rankedModels.filter(({ name }) => model.versus_published[name]);
    const getAction = ({ name }) => () => openExamples(suite, { model: model.name, reference: name });
    return renderTable("Leaderboard", rows, [
      createNameColumn("Published model", ({ name }) => name),
      { label: "Its score", getValue: (row) => row.mean.score, render: (row) => formatPercent(row.mean.score) },
      ...createTestColumns(rows, ({ name }) => model.versus_published[name], getAction),
    ]);
  });
  return renderPanel("Leaderboard", ["Your model minus each published one.", TEST_HINT],
    h("div.controls", renderSelect("Your model", "leaderboard.model", getModelOptions(models))), table);
}

function renderSuiteComparison(suite, { ranks, correlations, separated }) {
  const getKey = ([key]) => key;
  const rankColumns = Object.keys(separated).map((name) => (
    { label: name, ascending: true, getValue: ([, row]) => row[name], render: ([, row]) => row[name] ?? MISSING }));
  const rows = ranks
    .filter(([model]) => matchesFilter(model))
    .toSorted(([, a], [, b]) => compareValues(a[suite.name], b[suite.name]));
  return [
    renderPanel("Rank on each suite", "Each suite has its own rule and judge, so only ranks are comparable.",
      renderTable("Rank on each suite", rows, [createNameColumn("Model", getKey), ...rankColumns])),
    h("div.columns",
      renderPanel("Do the suites agree?", "Spearman correlation of the ranks, over the models that both scored.",
        renderTable("Rank correlations", correlations, [
          createNameColumn("Suites", (row) => row.suites.join(" and ")),
          { label: "Models", getValue: (row) => row.models },
          { label: "Correlation", getValue: (row) => row.spearman, render: (row) => formatFixed(row.spearman, 2) },
        ])),
      renderPanel("Which separates models best?", "The pairs of models whose difference is significant.",
        renderTable("Pairs separated", Object.entries(separated), [
          createNameColumn("Suite", getKey),
          { label: "Pairs", render: ([, row]) => `${row.separated} of ${row.pairs}` },
          { label: "Percent", getValue: ([, row]) => row.share, render: ([, row]) => formatPercent(row.share, 0) },
        ]))),
  ];
}
