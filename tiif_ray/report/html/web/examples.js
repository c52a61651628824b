// An example card: one item, with the results of one or two models. A source is {model, results}.

// `sort_score` is the score in percent, with the judge's confidence as its fractional part.
function getItemScore({ results }, item) {
  const sortScore = results.sort_score[item.row];
  return sortScore == null ? null : Math.floor(sortScore);
}

function renderCard(suite, item, sources) {
  const [before, after] = sources.map((source) => getItemScore(source, item));
  const change = before != null && after != null ? after - before : null;
  return h("article.card",
    h("div.card-header", h("span", item.id),
      change != null && h(change < 0 ? "strong.warn" : "strong", change ? `${formatSigned(change / 100, 0)} points` : "no change"),
      hasTimeline(suite) && renderButton("Add to film strip", () => addTimelineItem(suite, item), "link")),
    h("details.prompt", h("summary", { title: "Expand or collapse the prompt" }, item.text)),
    h("div.results", sources.map((source) => h("div.result",
      hasImages(suite) && !source.model.published && renderImage(suite, source, item),
      renderItemResult(suite, source, item)))));
}

// The embedded thumbnail or, failing that, the file in the run directory.
function renderImage(suite, { model, results }, item) {
  const renderPlaceholder = (reason) => h("div.image", h("span", reason));
  if (results.refusal[item.row] != null) return renderPlaceholder("Refused");
  if (!results.has_image[item.row]) return renderPlaceholder("No image yet");
  const thumbnailUrl = getThumbnailUrl(suite, model, item);
  const src = thumbnailUrl ?? results.links[item.row];
  const notEmbedded = renderPlaceholder("Not embedded: it is in the run directory");
  if (!src) return notEmbedded;
  const onclick = () => setParams({ "image.model": model.name, "image.item": item.id });
  const onerror = () => button.replaceWith(notEmbedded);
  const button = h("button.image", { type: "button", title: "Open the full image", onclick },
    h("img", { loading: !thumbnailUrl && "lazy", src, alt: `${model.name}: ${item.id}`, onerror }));
  return button;
}

// Shows the thumbnail at once, and replaces it if the full image loads from the run directory.
function bindImageDialog(dialog) {
  const close = () => setParams({ "image.model": null, "image.item": null });
  dialog.oncancel = close;
  dialog.onclick = (event) => event.target === dialog && close();
  bind(dialog, () => {
    const suite = getSuite();
    const [model, item] = [getModel(suite, "image.model"), suite.itemsById.get(getParam("image.item"))];
    if (!model || !item) return dialog.close();
    renderWithResults(dialog, suite, [model], ([{ results }]) => {
      const [thumbnailUrl, link] = [getThumbnailUrl(suite, model, item), results?.links[item.row]];
      const image = h("img", { src: thumbnailUrl, alt: `${model.name}: ${item.id}` });
      const status = h("span.muted", "Only the embedded copy is available here. The full image is in the run directory.");
      const onload = () => {
        image.src = link;
        setChildren(status, h("a.link", { href: link, target: "_blank", rel: "noopener" }, "Open the file"));
      };
      if (link) h("img", { onload, src: link });
      return h("figure", image,
        h("figcaption", h("h4", renderName(image.alt)), h("p", item.text), status, renderButton("Close", close)));
    });
    if (!dialog.open) dialog.showModal();
  });
}

function renderItemResult(suite, source, item) {
  const { model, results } = source;
  const getValue = (column) => results[column][item.row];
  const score = getItemScore(source, item);
  const isRefused = getValue("refusal") != null;
  return h("div",
    h("h4", renderName(model.name), suite.hasJudge && `: ${score == null ? "not judged" : `${score}%`}`),
    isRefused && h("p.warn", `Refused, so every question counts as wrong: ${getValue("refusal")}`),
    getValue("failure") && h("p.warn", `Failed: ${getValue("failure")}`),
    suite.hasJudge && renderVerdicts(results, item, score != null && !isRefused),
    results.corrected_rows.includes(item.row) && h("p.warn", "Corrected by labels."),
    getValue("lines") && renderOcrResult(item.prompt.targets, getValue("lines"), getValue("gned"), getValue("recall")),
    getValue("truncated")?.length > 0 && h("p.warn", `Prompt truncated by ${getValue("truncated").join(" and ")}.`),
    Object.entries(results.ratings).map(([name, values]) => values[item.row] != null && h("p", `${name}: ${values[item.row]}`)),
    renderDetails("The judge's reply", getValue("reply")),
    renderDetails("The generator's text", getValue("text")));
}

function renderVerdicts(results, { prompt, questionOffset }, isJudged) {
  if (!prompt.questions.length) return null;
  const formatAnswer = (isYes) => (isYes ? "yes" : "no");
  const hasProbabilities = isJudged && results.p_yes[questionOffset] >= 0;
  const rows = prompt.questions.map(([text, expected], index) => {
    const answer = Boolean(results.yes[questionOffset + index]);
    const isWrong = isJudged && answer !== expected;
    return h(isWrong ? "tr.wrong" : "tr",
      h("td.left", text), h("td", formatAnswer(expected)),
      h("td", isJudged ? `${formatAnswer(answer)} ${isWrong ? "✗" : "✓"}` : MISSING),
      hasProbabilities && h("td", formatFixed(results.p_yes[questionOffset + index] / 100, 2)));
  });
  const header = h("tr", h("th.left", "Question"), h("th", "Expected"), h("th", "Judge"), hasProbabilities && h("th", "P(yes)"));
  return h("table.verdicts", h("thead", header), h("tbody", rows));
}

function renderOcrResult(targets, lines, gned, recall) {
  const splitWords = (texts) => texts.join(" ").split(/\s+/).filter(Boolean);
  const renderWords = (texts, referenceTexts) => {
    const referenceWords = new Set(splitWords(referenceTexts).map((word) => word.toLowerCase()));
    return splitWords(texts).map((word) =>
      referenceWords.has(word.toLowerCase()) ? h("span.word.matched", word) : h("span.word", { title: "No exact match" }, word));
  };
  return h("div.ocr",
    h("p", h("span.muted", "Target"), renderWords(targets, lines)),
    h("p", h("span.muted", "OCR read"), lines.length ? renderWords(lines, targets) : " nothing"),
    h("p.muted", `GNED ${formatFixed(gned, 2)}, recall ${formatFixed(recall, 2)}`));
}
