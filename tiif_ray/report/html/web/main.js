// Binds each section of the page to the view state.

function scrollToSection() {
  document.getElementById(getParam("section"))?.scrollIntoView();
}

function bindModelSection(id, render) {
  bindContent(document.querySelector(`#${id} > div`), () => {
    const suite = getSuite();
    const models = getVisibleModels(suite);
    if (models.length || id === "provenance") return render(suite, models);
    return h("p.muted", suite.models.length ? `No model matches “${getParam("filter")}”.` : "No model has been evaluated yet.");
  });
}

const toggleTheme = () => setParams({ theme: isDark() ? "light" : "dark" });
const suiteOptions = DATA.suites.map(({ name }) => [name, name]);

bind(document.documentElement, (root) => (root.dataset.theme = isDark() ? "dark" : "light"));
setChildren(document.getElementById("tools"),
  suiteOptions.length > 1 && renderSelect("Suite", "suite", suiteOptions).lastChild,
  renderSearchInput("Filter models", "filter"),
  bindContent(renderButton("", toggleTheme), () => (isDark() ? "Light theme" : "Dark theme")));
for (const link of document.querySelectorAll("nav a")) {
  link.onclick = (event) => {
    event.preventDefault(); // Following the link would replace the whole fragment.
    setParams({ section: link.hash.slice(1) });
    scrollToSection();
  };
}

bindContent(document.getElementById("summary"), () => renderSummary(getSuite()));
bindModelSection("ranking", renderRankingSection);
bindModelSection("training", renderTrainingSection);
bindModelSection("weakness", renderBreakdownSection);
bindContent(document.querySelector("#examples > div"), () => renderGallery(getSuite()));
bindContent(document.getElementById("timeline"), () => renderTimeline(getSuite()));
bindModelSection("provenance", renderProvenanceSection);
bindImageDialog(document.querySelector("dialog"));

// After a reload or Back, the browser restores the scroll position itself. The gallery and the
// film strip load asynchronously, and determine the position of what follows them.
if (performance.getEntriesByType("navigation")[0]?.type === "navigate") {
  Promise.all(getSuite().models.map((model) => model.itemResults)).then(() => setTimeout(scrollToSection));
}
