// Number formatting and small numeric helpers. A null value is a missing one.

const MISSING = "–";
const formatFixed = (value, digits) => (value == null ? MISSING : value.toFixed(digits).replace("-", "−"));
const toPercent = (value) => (value == null ? null : 100 * value);
const formatPercent = (value, digits = 1) => formatFixed(toPercent(value), digits);
const formatSigned = (value, digits = 1) => (value > 0 ? "+" : "") + formatPercent(value, digits);
const formatInterval = (interval, format = formatPercent) =>
  interval ? `${format(interval[0])} to ${format(interval[1])}` : "";
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const formatPValue = (p) => (p == null ? MISSING : p < 0.001 ? "<\u00a00.001" : p.toFixed(3));
const capitalize = (text) => text[0].toUpperCase() + text.slice(1);
const getUnique = (values) => [...new Set(values)];

function computeMean(values) {
  if (!values.length || values.some((value) => value == null)) return null;
  return values.reduce((sum, value) => sum + value) / values.length;
}

function computeExtent(values) {
  const present = values.filter((value) => value != null);
  return present.reduce(([min, max], value) => [Math.min(min, value), Math.max(max, value)], [Infinity, -Infinity]);
}

// Missing values sort last in either direction.
function compareValues(a, b, descending = false) {
  if (a == null || b == null) return (a == null) - (b == null);
  const order = typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b;
  return descending ? -order : order;
}
