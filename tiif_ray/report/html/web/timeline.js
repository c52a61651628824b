// The film strip: the same items across training steps, to reveal images that degrade as scores rise.

const hasTimeline = (suite) => hasImages(suite) && suite.timeline.items.length > 0;
const getAddedItems = (suite) => (getParam("timeline.items") ?? "").split("\n").flatMap((id) => suite.itemsById.get(id) ?? []);

function addTimelineItem(suite, item) {
  const ids = getUnique([item, ...getAddedItems(suite)]).map(({ id }) => id);
  setParams({ "timeline.items": ids.join("\n"), section: "timeline" });
  scrollToSection();
}

function renderTimeline(suite) {
  if (!hasTimeline(suite)) return null;
  const series = suite.timeline.series.map((indices) => indices.map((index) => suite.models[index]));
  const seriesNames = series.map(([model]) => getSeriesName(model));
  const hasSteps = series[0].every((model) => model.step != null && getSeriesName(model) === seriesNames[0]);

  function renderFrames(items, sources) {
    const headers = sources.map(({ model }) => h("th", { scope: "col", title: model.name },
      hasSteps ? `step ${model.step}` : renderName(model.name),
      suite.hasJudge && h("div", h("strong", formatPercent(model.mean.score)))));
    const renderFrame = (source, item) => {
      const score = getItemScore(source, item);
      return h("td", renderImage(suite, source, item), suite.hasJudge && h("small", score == null ? MISSING : `${score}%`));
    };
    const rows = items.map((item) => h("tr",
      h("th", { scope: "row", title: item.text }, h("div", item.text)), sources.map((source) => renderFrame(source, item))));
    const style = `--frame-size: ${Math.min(160, Math.floor(960 / sources.length))}px`;
    return h("table.timeline", { "aria-label": "Film strip", style }, h("thead", h("tr", h("td"), headers)), h("tbody", rows));
  }

  const frames = bind(h("div.scroll"), (element) => {
    const models = series[seriesNames.indexOf(getChoice("timeline.series", seriesNames, seriesNames[0]))];
    const items = getUnique([...getAddedItems(suite), ...suite.timeline.items.map((row) => suite.items[row])]);
    renderWithResults(element, suite, models, (sources) => renderFrames(items, sources));
  });
  const hint = [
    `The same prompts ${hasSteps ? "through training" : "from the best models"}.`,
    suite.hasJudge && "Above: each model's overall score. Below each image: its own.",
  ];
  const select = series.length > 1 && renderSelect("Series", "timeline.series", seriesNames.map((name) => [name, name]));
  return renderPanel("Film strip", hint, select && h("div.controls", select), frames);
}
