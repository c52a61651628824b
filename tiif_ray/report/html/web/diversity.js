// The plots of `suite stats`. Each suite is [name, prompt count by word count, t-SNE points].

const suites = JSON.parse(document.getElementById("data").textContent);

const lengthTraces = suites.map(([name, promptCounts], index) => {
  const wordCounts = Object.keys(promptCounts).map(Number);
  const total = wordCounts.reduce((sum, wordCount) => sum + promptCounts[wordCount], 0);
  return {
    name: wrapLabel(name), mode: "lines+markers",
    x: wordCounts, y: wordCounts.map((wordCount) => toPercent(promptCounts[wordCount] / total)),
    line: { color: getColor(index), width: 2 }, marker: { symbol: getSymbol(index), size: 5 },
    hovertemplate: "%{x} words: %{y:.1f}%<extra></extra>",
  };
});

const projectionTraces = suites.filter(([, , points]) => points).map(([name, , points], index) => ({
  name: wrapLabel(name), mode: "markers", x: points.map(([x]) => x), y: points.map(([, y]) => y),
  marker: { color: getColor(index), symbol: getSymbol(index), size: 5, opacity: 0.7 },
  hoverinfo: "text", hovertext: points.map(([, , text]) => escapeLabel(text)),
}));

const hiddenAxis = { showticklabels: false, showgrid: false };
setChildren(
  document.getElementById("plots"),
  renderPanel("Lengths", "The fraction of each suite's prompts, by word count.", renderChart("Lengths", lengthTraces, {
    height: 460, showlegend: true, y: { title: "% of prompts", rangemode: "tozero" },
    x: { title: "Words", type: "log", tickvals: [1, 2, 5, 10, 20, 50, 100, 200, 500, 1000] },
  })),
  projectionTraces.length > 0 && renderPanel("t-SNE map", "Nearby prompts are similar in meaning. Large suites are sampled.",
    renderChart("t-SNE map", projectionTraces, { height: 460, showlegend: true, x: hiddenAxis, y: hiddenAxis })),
);
