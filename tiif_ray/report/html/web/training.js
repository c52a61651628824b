// Scores by step, settings grids, axis effects, the race, and differences from the baseline.

function renderTrainingSection(suite, models) {
  const body = bindContent(h("div"), () => {
    const length = getLength(suite, "training.length");
    return [
      renderCurves(suite, models, length), renderGrids(suite, models, length), renderAxisEffects(suite, models),
      renderRace(suite, models), renderBaselineTests(suite, models, length),
    ];
  });
  if (!body.childElementCount) return h("p.muted", "These models have no training steps, settings grid or baseline.");
  return [h("div.controls", renderLengthSelect(suite, "training.length", "All lengths")), body];
}

function renderCurves(suite, models, selectedLength) {
  const allSeries = [...Map.groupBy(models.filter((model) => model.step != null), getSeriesName)];
  if (!allSeries.length) return null;
  const series = allSeries.slice(0, PALETTE.length)
    .map(([name, checkpoints]) => [name, checkpoints.toSorted((a, b) => a.step - b.step)]);
  // Up to two series get a line for each length. With more, the lengths are averaged.
  const lengths = selectedLength ? [selectedLength] : series.length <= 2 ? suite.lengths : [null];

  // Checkpoints saved at growing intervals would overlap at the left of a linear axis.
  const steps = getUnique(series.flatMap(([, checkpoints]) => checkpoints.map(({ step }) => step))).sort((a, b) => a - b);
  const stepAxis = steps[0] > 0 && steps[steps.length >> 1] * 8 <= steps.at(-1) ? { type: "log", dtick: 1 } : {};

  // `getPoint` returns a model's {y, interval, isEstimate} at one length.
  function renderCurve(title, getPoint, { isPrimary, scope, order, format = (y) => formatFixed(y, 1) }) {
    const traces = series.flatMap(([name, checkpoints], seriesIndex) => lengths.flatMap((length, lengthIndex) => {
      const points = checkpoints
        .map((model) => ({ model, length, x: model.step, ...getPoint(model, length) }))
        .filter((point) => point.y != null);
      const label = lengths.length > 1 ? `${name}, ${length}` : name;
      const colorIndex = series.length > 1 ? seriesIndex : lengthIndex;
      return points.length ? createLineTraces(label, points, colorIndex, lengthIndex ? "dot" : "solid", format) : [];
    }));
    traces.sort((a, b) => !a.fill - !b.fill); // Plot all bands below all lines.
    const legendHeight = innerWidth < 640 ? 16 * traces.length : 0;
    const layout = {
      height: isPrimary ? 340 + legendHeight : 180, showlegend: Boolean(isPrimary),
      x: { title: isPrimary ? "step" : "", ...stepAxis },
      onPointClick: ({ model, length }) => openExamples(suite, { model, length, scope, order }),
    };
    return traces.length > 0 && h("div", h("h4", title), renderChart(`${title} by step`, traces, layout));
  }

  const createPoint = (byLength, length, interval) => ({ y: toPercent(getMetric(byLength, length)), interval: interval?.map(toPercent) });
  const getOverallPoint = (model, length) => model.dropped
    ? { ...createPoint(model.dropped.estimate.overall, length), isEstimate: true }
    : createPoint(model.overall, length, length ? model.intervals.overall[length] : model.mean.interval);
  const renderDimensionCurve = (name) => renderCurve(name,
    (model, length) => createPoint(model.dimensions[name], length, model.intervals.dimensions[name][length]),
    { scope: `dimension: ${name}` });
  const auxiliaryCurves = getAuxiliaryMetrics(suite).map(({ label, getValues, order }) =>
    renderCurve(label, (model, length) => ({ y: getMetric(getValues(model), length) }),
      { isPrimary: !suite.hasJudge, order, format: (y) => formatFixed(y, 3) }));
  const hint = [
    "Bands are 95% intervals.",
    !lengths[0] && "Lengths are averaged: choose one for the dimensions' bands.",
    models.some((model) => model.dropped) && "Hollow markers are estimates for models that the race dropped.",
    allSeries.length > series.length && `The best ${series.length} of ${allSeries.length} series are shown: filter for others.`,
    "Click a point for its examples.",
  ];
  return [
    suite.hasJudge && renderPanel("Score by step", hint, renderCurve("overall", getOverallPoint, { isPrimary: true }),
      suite.dimensions.length > 1 && h("div.multiples", suite.dimensions.slice(0, 24).map(renderDimensionCurve))),
    auxiliaryCurves.some(Boolean) && renderPanel("OCR and scorers by step", suite.ocr_note, h("div.multiples", auxiliaryCurves)),
  ];
}

// A heatmap for each entry with a grid: its settings by step or, without steps, by its last axis.
function renderGrids(suite, models, length) {
  const gridModels = models.filter((model) => suite.hasJudge && Object.keys(model.axes).length && !model.unranked);
  const entries = Map.groupBy(gridModels.toSorted((a, b) => a.index - b.index), (model) => model.entry);
  return [...entries].slice(0, 12).map(([entry, members]) => {
    const hasSteps = members.every((model) => model.step != null);
    if (hasSteps) members.sort((a, b) => a.step - b.step);
    const getColumnKey = (model) => (hasSteps ? String(model.step) : formatAxes(model.axes).at(-1));
    const getRowKey = (model) => formatAxes(model.axes).slice(0, hasSteps ? Infinity : -1).join(", ") || entry;
    const rows = [...Map.groupBy(members, getRowKey)].map(([name, row]) => ({ name, cells: Map.groupBy(row, getColumnKey) }));
    const columns = getUnique(members.map(getColumnKey)).map((label) => {
      const getCellModel = (row) => row.cells.get(label)?.[0];
      return {
        label, getValue: (row) => getMetric(getCellModel(row)?.overall, length),
        getAction: (row) => getCellModel(row) && (() => openExamples(suite, { model: getCellModel(row).name, length })),
      };
    });
    return renderPanel(`Settings of ${entry}`, hasSteps ? "Overall, by step." : "Overall.",
      renderHeatmap(`Settings of ${entry}`, rows, [createNameColumn("Settings", (row) => row.name), ...columns]));
  });
}

function renderAxisEffects(suite, models) {
  const entries = new Set(models.map((model) => model.entry));
  const effects = suite.axis_effects.filter((effect) => entries.has(effect.entry));
  const getLabel = ({ entry, axis, value, reference }) =>
    `${entry}, ${axis}: ${formatSetting(value)} minus ${formatSetting(reference)}`;
  const hint = ["Each axis, averaged over the steps and the other axes, at all lengths.", TEST_HINT];
  return effects.length > 0 && renderPanel("Axis effects", hint, renderTable("Axis effects", effects, [
    createNameColumn("Effect", getLabel),
    { label: "Pairs", getValue: (effect) => effect.pair_count },
    ...createTestColumns(effects, (effect) => effect),
  ]));
}

function renderRace(suite, models) {
  const dropped = models.filter((model) => model.dropped).toSorted((a, b) => b.dropped.after - a.dropped.after);
  if (!dropped.length) return null;
  const renderProgress = (model) => h("progress", { max: suite.prompt_count, value: model.dropped.after });
  const hint = `The race eliminated ${formatCount(dropped.length, "model")} early. ` +
    "Their values are estimates from the evaluated prompts, not scores.";
  return renderPanel("Race", hint, renderTable("Race", dropped, [
    createModelColumn(suite),
    { label: `Dropped after, of ${formatCount(suite.prompt_count, "prompt")}`, getValue: (model) => model.dropped.after },
    { label: "Fraction evaluated", alignLeft: true, render: renderProgress },
    {
      label: "Estimate", getValue: (model) => model.dropped.estimate.mean.score,
      render: ({ dropped: { estimate: { mean } } }) => [formatPercent(mean.score), renderBounds(mean.interval)],
      getAction: (model) => () => openExamples(suite, { model: model.name }),
    },
  ]));
}

function renderBaselineTests(suite, visibleModels, length) {
  const getOverallTest = ({ versus_baseline: tests }) => (length ? tests?.overall[length] : tests?.mean);
  const models = visibleModels.filter(getOverallTest);
  if (!models.length) return null;
  const getBaselineName = (model) => model.versus_baseline.baseline;
  const createAction = (scope) => (model) => () =>
    openExamples(suite, { model: model.name, reference: getBaselineName(model), length, scope });
  const dimensionColumns = suite.dimensions.map((name) => {
    const getTests = (model) => (length ? [length] : suite.lengths).map((key) => model.versus_baseline.dimensions[name][key]);
    const getValue = (model) => computeMean(getTests(model).map((test) => test?.difference));
    const render = (model) => formatSigned(getValue(model)) + (getTests(model).some((test) => test?.significant) ? "*" : "");
    return { label: name, getValue, render, getAction: createAction(`dimension: ${name}`) };
  });
  const pairColumn = { label: "Paired with", alignLeft: true, className: "wrap", render: (model) => renderName(getBaselineName(model)) };
  const dimensionHint = `In points. * is significant${length ? "" : " at one length or more"}, after adjustment.`;
  return [
    renderPanel(`Against the baseline, ${suite.baseline}`, TEST_HINT, renderTable("Against the baseline", models, [
      createModelColumn(suite), ...(suite.baseline_models.length > 1 ? [pairColumn] : []),
      ...createTestColumns(models, getOverallTest, createAction()),
    ])),
    dimensionColumns.length > 1 && renderPanel("Against the baseline, by dimension", dimensionHint,
      renderHeatmap("Baseline by dimension", models, [createModelColumn(suite), ...dimensionColumns], { diverging: true })),
  ];
}
