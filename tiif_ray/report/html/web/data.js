// The embedded data, and selectors that combine it with the view state.

const DATA = JSON.parse(document.getElementById("data").textContent);

DATA.suites.forEach((suite, suiteIndex) => {
  suite.index = suiteIndex;
  const rankingRows = new Map(suite.ranking.map((row, order) => [row.model, { ...row, order }]));
  suite.models.forEach((model, index) => Object.assign(model, { index, ranking: rankingRows.get(model.name) }));
  const getOrder = (model) => model.ranking?.order ?? rankingRows.size + Boolean(model.unranked);
  suite.rankedModels = suite.models.toSorted((a, b) => getOrder(a) - getOrder(b));
  suite.modelsByName = new Map(suite.models.map((model) => [model.name, model]));
  suite.hasJudge = suite.judge != null;
  suite.dimensions = suite.hasJudge ? Object.keys(suite.taxonomy) : [];
  suite.types = suite.hasJudge ? Object.values(suite.taxonomy).flat() : [];

  let questionCount = 0;
  suite.items = suite.items.map(([promptIndex, length, sample], row) => {
    const prompt = suite.prompts[promptIndex];
    const id = `${prompt.type}/${length}/${prompt.index}${sample ? `#${sample}` : ""}`;
    const questionOffset = questionCount;
    questionCount += prompt.questions.length;
    return { id, row, prompt, length, text: prompt.texts[length], questionOffset };
  });
  suite.itemsById = new Map(suite.items.map((item) => [item.id, item]));
});

const getSuite = () => DATA.suites.find((suite) => suite.name === getParam("suite")) ?? DATA.suites[0];
const getModel = (suite, param) => suite.modelsByName.get(getParam(param));
const getLength = (suite, param) => getChoice(param, suite.lengths);
const getModelOptions = (models) => models.map(({ name }) => [name, name]);

// The filter's parts, split at `*`, must occur in the name in order.
function matchesFilter(name) {
  let offset = 0;
  return getQuery("filter").split("*").every((part) => {
    const index = name.toLowerCase().indexOf(part, offset);
    offset = index + part.length;
    return index >= 0;
  });
}

const getVisibleModels = (suite) => suite.rankedModels.filter((model) => matchesFilter(model.name));

// A metric at `length`, or its mean over all lengths if `length` is null.
const getMetric = (byLength, length) =>
  length ? (byLength?.[length] ?? null) : computeMean(Object.values(byLength ?? {}));

function renderLengthSelect(suite, param, allLabel, resets) {
  const options = suite.lengths.map((length) => [length, capitalize(length)]);
  return options.length > 1 && renderSelect("Prompts", param, [[null, allLabel], ...options], { resets });
}

const MARKERS = ["partial", "rewritten", "dropped", "corrected", "unranked"];

function createModelColumn(suite) {
  const renderTags = (model) => [
    suite.baseline_models.includes(model.name) && h("span.tag", "baseline"),
    MARKERS.map((marker) => Boolean(model[marker]) && h("span.tag", marker)),
  ];
  return {
    ...createNameColumn("Model", (model) => model.name),
    render: (model) => [renderName(model.name), renderTags(model)],
  };
}

const formatSetting = (value) => (typeof value === "string" ? value : JSON.stringify(value));
const formatAxes = (axes) => Object.entries(axes).map(([name, value]) => `${name} ${formatSetting(value)}`);
// An unranked checkpoint ran under other settings than its entry's, so it is in a series of its own.
const getSeriesName = (model) =>
  [model.entry, ...formatAxes(model.axes)].join(", ") + (model.unranked ? " (unranked)" : "");

// The OCR and scorer metrics. `order` is the gallery's sort key for each.
function getAuxiliaryMetrics({ ocr, scorers, models }) {
  const ocrMetrics = [
    { label: "GNED (lower is better)", ascending: true, getValues: (model) => model.ocr.gned, order: "gned" },
    { label: "OCR recall", getValues: (model) => model.ocr.recall, order: "recall" },
  ];
  const scorerMetrics = Object.keys(scorers).map((name) => (
    { label: name, isScorer: true, getValues: (model) => model.scorers[name], order: `rating:${name}` }));
  const hasValues = ({ getValues }) =>
    models.some((model) => Object.values(getValues(model) ?? {}).some((value) => value != null));
  return [...(ocr ? ocrMetrics : []), ...scorerMetrics].filter(hasValues);
}

const getBlock = (suite, key) => document.getElementById(`block-${suite.index}-${key}`);

// Resolves to {model, results}. `results` is undefined if the size budget excluded the model.
async function loadItemResults(suite, model) {
  const block = getBlock(suite, model.index);
  if (block && !model.itemResults) {
    const bytes = Uint8Array.from(atob(block.textContent), (character) => character.charCodeAt(0));
    model.itemResults = new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  }
  return { model, results: await model.itemResults };
}

// Renders from the models' item results, unless a later call for the same element supersedes this one.
async function renderWithResults(element, suite, models, render) {
  const request = (element.latestRequest = Promise.all(models.map((model) => loadItemResults(suite, model))));
  const sources = await request;
  if (element.latestRequest === request) setChildren(element, render(sources));
}

function getThumbnailUrl(suite, model, item) {
  const index = suite.thumbnails[model.index]?.[item.row];
  if (index == null) return null;
  suite.thumbnailData ??= getBlock(suite, "thumbnails").textContent.split(" ");
  return `data:image/webp;base64,${suite.thumbnailData[index]}`;
}

const hasImages = (suite) => Object.keys(suite.thumbnails).length > 0;
