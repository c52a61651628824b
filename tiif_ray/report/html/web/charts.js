// Plotly charts in the page's theme.

const PALETTE = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c8c8c", "#b3a800"];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "triangle-down", "star", "x"];

const getColor = (index) => (index % PALETTE.length === 0 && isDark() ? "#3d9fdc" : PALETTE[index % PALETTE.length]);
const getSymbol = (index) => SYMBOLS[index % SYMBOLS.length];

// Plotly parses a subset of HTML in its labels.
const escapeLabel = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function wrapLabel(text) {
  const maxLength = innerWidth < 640 ? 24 : 48;
  const lines = [];
  for (const segment of splitName(text)) {
    if (lines.at(-1)?.length + segment.length <= maxLength) lines.push(lines.pop() + segment);
    else lines.push(segment);
  }
  return lines.map(escapeLabel).join("<br>");
}

const plotlyLoaded = new Promise((resolve) => addEventListener("DOMContentLoaded", resolve));
const plottedElements = new Set();

// `onPointClick` receives the clicked point's `customdata`.
function renderChart(label, traces, { height = 320, x = {}, y = {}, onPointClick, ...layoutOverrides }) {
  const element = h("div.chart", { role: "img", "aria-label": label, style: `height: ${height}px` });
  const [textColor, gridColor] = isDark() ? ["#a0a9b8", "#2f3541"] : ["#596373", "#e6e9ee"];
  const createAxis = ({ title, ...overrides }) => ({
    title: { text: title, standoff: 8 }, gridcolor: gridColor, zerolinecolor: textColor, zeroline: false,
    automargin: true, fixedrange: true, ...overrides,
  });
  const plot = () => {
    for (const old of plottedElements) if (!old.isConnected && plottedElements.delete(old)) Plotly.purge(old);
    if (!element.isConnected) return;
    const layout = {
      height, xaxis: createAxis(x), yaxis: createAxis(y), margin: { l: 36, r: 12, t: 10, b: 28 },
      font: { color: textColor, size: 12, family: getComputedStyle(element).fontFamily },
      paper_bgcolor: "rgba(0,0,0,0)", plot_bgcolor: "rgba(0,0,0,0)", hovermode: "closest",
      showlegend: false, legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" }, ...layoutOverrides,
    };
    Plotly.newPlot(element, traces, layout, { displayModeBar: false, responsive: true });
    plottedElements.add(element);
    if (onPointClick) element.on("plotly_click", (event) => onPointClick(event.points[0].customdata));
  };
  // One task per chart keeps the tables responsive while the charts are plotted.
  plotlyLoaded.then(() => setTimeout(plot));
  return element;
}

// A line through `points` of {x, y, interval, model, length, isEstimate}, and the band of their intervals.
function createLineTraces(name, points, colorIndex, dash, format) {
  const bounded = points.filter((point) => point.interval);
  const outline = [
    ...bounded.map(({ x, interval }) => [x, interval[1]]),
    ...bounded.toReversed().map(({ x, interval }) => [x, interval[0]]),
  ];
  const [color, symbol, isDense] = [getColor(colorIndex), getSymbol(colorIndex), points.length > 30];
  const common = { legendgroup: escapeLabel(name), type: "scatter" };
  const band = {
    ...common, x: outline.map(([x]) => x), y: outline.map(([, y]) => y), mode: "lines", line: { width: 0 },
    fill: "toself", fillcolor: color + (isDark() ? "33" : "22"), hoverinfo: "skip", showlegend: false,
  };
  const line = {
    ...common, name: wrapLabel(name), x: points.map(({ x }) => x), y: points.map(({ y }) => y), mode: "lines+markers",
    line: { color, width: isDense ? 1.5 : 2, dash },
    marker: { size: isDense ? 3 : 7, symbol: points.map(({ isEstimate }) => (isEstimate ? `${symbol}-open` : symbol)) },
    customdata: points.map(({ model, length }) => ({ model: model.name, length })),
    hoverinfo: "text",
    hovertext: points.map(({ model, y, interval, isEstimate }) => {
      const bounds = interval ? ` (${formatInterval(interval, format)})` : "";
      return `${wrapLabel(model.name)}<br>${format(y)}${bounds}${isEstimate ? "<br>dropped: an estimate" : ""}`;
    }),
  };
  return [band, line];
}
