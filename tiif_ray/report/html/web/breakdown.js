// Scores by dimension, type and skill; short against long prompts; OCR and scorer metrics.

function renderBreakdownSection(suite, models) {
  if (!suite.hasJudge) return h("p.muted", "Scores by dimension need a judge.");
  const heatmaps = bindContent(h("div"), () => {
    const length = getLength(suite, "breakdown.length");
    const renderLevel = (level, names, hint) => {
      const columns = names.map((name) => ({
        label: name, getValue: (model) => getMetric(model[`${level}s`]?.[name], length),
        getAction: (model) => () => openExamples(suite, { model: model.name, length, scope: `${level}: ${name}` }),
      }));
      return names.length > 0 &&
        renderPanel(`By ${level}`, hint, renderHeatmap(`By ${level}`, models, [createModelColumn(suite), ...columns]));
    };
    return [
      renderLevel("dimension", suite.dimensions, "Click a cell for its examples, worst first. With the keyboard: Tab, the arrow keys and Enter."),
      suite.types.length > suite.dimensions.length && renderLevel("type", suite.types, "A type with few prompts has a noisy score."),
      renderLevel("skill", Object.keys(suite.models[0].skills ?? {}), "A prompt may count towards several."),
    ];
  });
  return [
    h("div.controls", renderLengthSelect(suite, "breakdown.length", "Mean of lengths")),
    heatmaps, renderLengthGap(suite, models), renderAuxiliaryTables(suite, models),
  ];
}

function renderLengthGap(suite, visibleModels) {
  const models = visibleModels.filter((model) => model.length_gap);
  if (!models.length) return null;
  const [short, long] = ["short", "long"].map((length) => models.map((model) => toPercent(model.overall[length])));
  const [min, max] = computeExtent([...short, ...long]);
  const range = [min - 3, max + 3];
  const diagonal = { x: range, y: range, mode: "lines", line: { color: "#8c8c8c", width: 1, dash: "dot" }, hoverinfo: "skip" };
  const scatter = {
    x: short, y: long, mode: models.length <= 6 ? "markers+text" : "markers", hoverinfo: "text",
    marker: { color: getColor(0), size: 9, opacity: 0.85 }, customdata: models.map((model) => model.name),
    text: models.map((model) => wrapLabel(model.name)), cliponaxis: false,
    textposition: short.map((x) => (x > (min + max) / 2 ? "middle left" : "middle right")),
    hovertext: models.map(({ name, overall }) =>
      `${wrapLabel(name)}<br>short ${formatPercent(overall.short)}, long ${formatPercent(overall.long)}`),
  };
  const layout = {
    height: models.length > 6 ? 440 : 280,
    x: { title: "overall, short prompts", range }, y: { title: "overall, long prompts", range },
    onPointClick: (model) => openExamples(suite, { model, length: "long" }),
  };
  const [differenceColumn, intervalColumn] = createTestColumns(models, (model) => model.length_gap);
  return h("div.columns",
    renderPanel("Short against long", "Below the line, a model does worse on long prompts.",
      renderChart("Short against long", [diagonal, scatter], layout)),
    renderPanel("Length gap", "Short minus long, in points. * is significant after adjusting for all the models.",
      renderTable("Length gap", models, [createModelColumn(suite), differenceColumn, intervalColumn])));
}

const describeScorers = (suite) => Object.entries(suite.scorers).map(([name, label]) => `${name}: ${label}.`);

function createMetricColumns(suite, metrics) {
  return metrics.flatMap(({ label, getValues, order, ascending }) => suite.lengths.map((length) => ({
    group: label, label: length, ascending, getValue: (model) => getValues(model)?.[length],
    render: (model) => formatFixed(getValues(model)?.[length], 3),
    getAction: (model) => () => openExamples(suite, { model: model.name, length, order }),
  })));
}

function renderAuxiliaryTables(suite, visibleModels) {
  const models = visibleModels.filter((model) => !model.published);
  const renderMetrics = (title, hint, metrics) => metrics &&
    renderPanel(title, hint, renderTable(title, models, [createModelColumn(suite), ...createMetricColumns(suite, metrics)]));
  const { ocr, scorers } = Object.groupBy(getAuxiliaryMetrics(suite), (metric) => (metric.isScorer ? "scorers" : "ocr"));
  return h("div.columns",
    renderMetrics("OCR", [`Read by ${suite.ocr}, and not part of the judged text score.`, suite.ocr_note], ocr),
    renderMetrics("Scorers", describeScorers(suite), scorers));
}
