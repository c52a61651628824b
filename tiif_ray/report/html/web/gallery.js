// The example gallery: one model's worst items first, or two models with the regressions first.

const INITIAL_CARD_COUNT = 8;
const CARD_INCREMENT = 24;

// `model` and `reference` are names.
function openExamples(suite, { model, reference, scope, length, order }) {
  setParams({
    suite: suite.index ? suite.name : null, section: "examples", model, reference, scope, order,
    "examples.length": length, search: null, cards: null,
  });
  scrollToSection();
  document.querySelector("#examples h2").focus({ preventScroll: true });
}

function getScopeOptions(suite) {
  const createOptions = (level, names) => names.map((name) => [`${level}: ${name}`, `${capitalize(level)}: ${name}`]);
  return [
    [null, "Everything"],
    ...createOptions("group", Object.keys(suite.models[0].groups ?? {})),
    ...createOptions("dimension", suite.dimensions),
    ...createOptions("type", suite.types.length > suite.dimensions.length ? suite.types : []),
    ...createOptions("skill", Object.keys(suite.models[0].skills ?? {})),
  ];
}

function renderGallery(suite) {
  if (!suite.models.length) return h("p.muted", "No model has been evaluated yet.");
  const defaultModel = suite.models[suite.pair.at(-1)];
  const [modelOptions, scopeOptions] = [getModelOptions(suite.rankedModels), getScopeOptions(suite)];
  const orderOptions = getAuxiliaryMetrics(suite).map(({ order, label }) => [order, label]);
  if (suite.hasJudge || !orderOptions.length) orderOptions.unshift(["score", "The judge's score"]);
  const resets = { cards: null };

  const cardList = bind(h("div"), (element) => {
    const query = {
      scope: getChoice("scope", scopeOptions.map(([value]) => value)),
      order: getChoice("order", orderOptions.map(([value]) => value), orderOptions[0][0]),
      length: getLength(suite, "examples.length"),
      search: getQuery("search"),
    };
    const models = [getModel(suite, "reference"), getModel(suite, "model") ?? defaultModel].filter(Boolean);
    renderWithResults(element, suite, models, (sources) => renderCardList(suite, sources, query));
  });
  return h("div.panel",
    h("div.controls",
      renderSelect("Model", "model", modelOptions, { fallback: defaultModel.name, resets }),
      modelOptions.length > 1 && renderSelect("Beside", "reference", [[null, "No other model"], ...modelOptions], { resets }),
      scopeOptions.length > 1 && renderSelect("Show", "scope", scopeOptions, { resets }),
      renderLengthSelect(suite, "examples.length", "All lengths", resets),
      orderOptions.length > 1 && renderSelect("Worst by", "order", orderOptions, { resets }),
      renderSearchInput("Search prompts", "search", resets)),
    cardList);
}

// Item ids, as caveats list them, select exactly those items. Other text is matched as a substring.
function findItems(suite, { scope, length, search }) {
  const ids = new Set(search.replace(/\.$/, "").split(/\s*,\s*/));
  const itemsWithId = suite.items.filter((item) => ids.has(item.id.toLowerCase()));
  if (itemsWithId.length) return itemsWithId;
  const getSearchText = ({ id, text, prompt }) => [id, text, ...prompt.questions.map(([question]) => question)].join("\n");
  return suite.items.filter((item) =>
    (!length || item.length === length) && (!scope || item.prompt.scopes.includes(scope)) &&
    (!search || getSearchText(item).toLowerCase().includes(search)));
}

// Higher is better. Null if the item has no value for `order`.
function getSortValue({ results }, { row }, order) {
  if (order === "score") return results.sort_score[row];
  if (order === "gned") return results.gned[row] == null ? null : -results.gned[row];
  return order === "recall" ? results.recall[row] : results.ratings[order.slice("rating:".length)][row];
}

function getSortKey(sources, item, order) {
  const values = sources.map((source) => getSortValue(source, item, order));
  if (values.includes(null)) return null;
  if (values.length === 1) return values[0];
  return order === "score" ? Math.floor(values[1]) - Math.floor(values[0]) : values[1] - values[0];
}

function renderCardList(suite, sources, query) {
  const excluded = sources.find(({ results }) => !results);
  if (excluded) {
    return h("p.notice", `The examples of ${excluded.model.name} exceed this page's size budget. To include them, run `,
      h("code", "tiif-ray report PATH --model NAME"), ".");
  }
  const entries = findItems(suite, query)
    .map((item) => ({ item, key: getSortKey(sources, item, query.order) }))
    .filter(({ key }) => query.order === "score" || query.search || key != null)
    .sort((a, b) => compareValues(a.key, b.key));

  const isPaired = sources.length > 1;
  const countChanges = (sign) => entries.filter(({ key }) => Math.sign(key) === sign).length.toLocaleString("en");
  const status = [
    `${formatCount(entries.length, "image")}, `,
    isPaired
      ? `regressions first: ${sources[1].model.name} is worse than ${sources[0].model.name} on ${countChanges(-1)} and better on ${countChanges(1)}.`
      : "worst first.",
    suite.prompts.length < suite.prompt_count && ` From a sample of ${formatCount(suite.prompts.length, "prompt")}.`,
  ];
  const getCardCount = () => getCount("cards", INITIAL_CARD_COUNT);
  const moreButton = renderButton("Show more", () => setParams({ cards: getCardCount() + CARD_INCREMENT }), "control.more");
  // Existing cards are reused, so that the scroll position holds when more are appended.
  const cards = bind(h(isPaired ? "div.cards.paired" : "div.cards"), (element) => {
    while (element.childElementCount > getCardCount()) element.lastChild.remove();
    const added = entries.slice(element.childElementCount, getCardCount());
    element.append(...added.map(({ item }) => renderCard(suite, item, sources)));
    moreButton.hidden = getCardCount() >= entries.length;
  });
  return [h("p.hint", { role: "status" }, status), cards, moreButton];
}
