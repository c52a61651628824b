// Sortable tables. Their sort order and row count are the parameters `sort.NAME` and `rows.NAME`.
//
// A column has a `label` and optionally: `group` (a shared heading), `getValue` (the sort key),
// `render`, `getAction` (a click handler for a row), `getStyle`, `getTitle`, `className`,
// `alignLeft`, `ascending` (its first sort direction) and `isRowHeader`.

const getInitialRowCount = (rows) => (rows.length <= 30 ? rows.length : 12);
const ROW_INCREMENT = 100;

const getColumnName = (column) => [column.group, column.label].filter(Boolean).join(" ");
const getAlignment = (column) => (column.alignLeft ? ".left" : column.group ? ".center" : "");
const createNameColumn = (label, getValue) => (
  { label, getValue, render: (row) => renderName(getValue(row)), isRowHeader: true, alignLeft: true, ascending: true });

function getSort(tableName, columns) {
  const [, name, direction] = getParam(`sort.${tableName}`)?.match(/^(.*):(asc|desc)$/s) ?? [];
  const column = columns.find((candidate) => candidate.getValue && getColumnName(candidate) === name);
  return { column, descending: direction === "desc" };
}

function renderTable(name, rows, columns, className = "plain") {
  const getRowCount = () => getCount(`rows.${name}`, getInitialRowCount(rows));
  const body = bindContent(h("tbody", { onkeydown: handleArrowKey }), () => {
    const { column, descending } = getSort(name, columns);
    const compareRows = (a, b) => compareValues(column.getValue(a), column.getValue(b), descending);
    const visibleRows = (column ? rows.toSorted(compareRows) : rows).slice(0, getRowCount());
    const elements = visibleRows.map((row) => h("tr", columns.map((each) => renderCell(each, row))));
    elements.map((element) => element.querySelector("button.cell")).find(Boolean)?.setAttribute("tabindex", 0);
    return elements;
  });
  const showMore = () => setParams({ [`rows.${name}`]: getRowCount() + ROW_INCREMENT });
  const moreButton = bind(renderButton("", showMore, "control.more"), (button) => {
    button.hidden = getRowCount() >= rows.length;
    button.textContent = `Show more (${getRowCount()} of ${rows.length.toLocaleString("en")})`;
  });
  const headers = columns.map((column) => renderHeader(name, columns, column));
  const head = h("thead", renderGroupHeaders(columns), h("tr", headers));
  const attributes = { "aria-label": name, style: `--columns: ${columns.length - 1}` };
  return [h("div.scroll", h(`table.${className}`, attributes, head, body)), moreButton];
}

function renderHeader(tableName, columns, column) {
  const header = h(`th${getAlignment(column)}${column.isRowHeader ? ".sticky" : ""}`, { scope: "col" });
  if (!column.getValue) return setChildren(header, column.label);
  const onclick = () => {
    const sort = getSort(tableName, columns);
    const descending = sort.column === column ? !sort.descending : !column.ascending;
    setParams({ [`sort.${tableName}`]: `${getColumnName(column)}:${descending ? "desc" : "asc"}` });
  };
  const attributes = { onclick, "aria-label": `Sort by ${getColumnName(column)}` };
  return bind(setChildren(header, h("button", attributes, renderName(column.label))), () => {
    const sort = getSort(tableName, columns);
    header.ariaSort = sort.column !== column ? null : sort.descending ? "descending" : "ascending";
  });
}

function renderGroupHeaders(columns) {
  if (!columns.some((column) => column.group)) return null;
  const spans = [];
  for (const { group = "", isRowHeader } of columns) {
    if (group && spans.at(-1)?.group === group) spans.at(-1).colspan++;
    else spans.push({ group, isRowHeader, colspan: 1 });
  }
  return h("tr", spans.map(({ group, isRowHeader, colspan }) =>
    h(isRowHeader ? "th.sticky" : "th", { colspan, scope: "colgroup" }, group)));
}

function renderCell(column, row) {
  const content = (column.render ?? column.getValue)(row);
  if (column.isRowHeader) return h("th.left.sticky", { scope: "row", title: column.getValue(row) }, h("div", content));
  const onclick = column.getAction?.(row);
  const attributes = { style: column.getStyle?.(row), title: column.getTitle?.(row) };
  return h(`td${getAlignment(column)}${column.className ? `.${column.className}` : ""}`, attributes,
    onclick ? h("button.cell", { tabindex: -1, onclick }, content) : content);
}

// Roving tabindex: a table is one tab stop, and the arrow keys move between its cells.
function handleArrowKey(event) {
  const step = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[event.key];
  const current = event.target.closest("button.cell");
  if (!step || !current) return;
  event.preventDefault();
  const rows = event.currentTarget.rows;
  let [rowIndex, columnIndex] = [current.closest("tr").sectionRowIndex, current.parentNode.cellIndex];
  for (let cell; (cell = rows[(rowIndex += step[0])]?.cells[(columnIndex += step[1])]); ) {
    const target = cell.querySelector("button.cell");
    if (!target) continue;
    event.currentTarget.querySelector('[tabindex="0"]').tabIndex = -1;
    target.tabIndex = 0;
    return target.focus();
  }
}

// The value columns share one color scale. A `diverging` scale is centered on zero.
function renderHeatmap(name, rows, [nameColumn, ...columns], { diverging } = {}) {
  let [min, max] = computeExtent(rows.flatMap((row) => columns.map((column) => column.getValue(row))));
  if (diverging) [min, max] = [-Math.max(-min, max), Math.max(-min, max)];
  const [format, isDense] = [diverging ? formatSigned : formatPercent, columns.length > 16];
  const coloredColumns = columns.map((column) => ({
    render: (row) => format(column.getValue(row), isDense ? 0 : 1),
    getTitle: (row) => `${nameColumn.getValue(row)}, ${column.label}: ${format(column.getValue(row))}`,
    getStyle: (row) => getHeatStyle(column.getValue(row), min, max),
    ...column,
  }));
  return [
    renderTable(name, rows, [nameColumn, ...coloredColumns], isDense ? "heatmap.dense" : "heatmap"),
    min < max && h("div.scale", format(min, 0), h("i"), format(max, 0)),
  ];
}

function getHeatStyle(value, min, max) {
  if (value == null) return null;
  const intensity = max > min ? (2 * (value - min)) / (max - min) - 1 : 0;
  const color = `var(${intensity < 0 ? "--low" : "--high"}) ${Math.round(100 * Math.abs(intensity))}%`;
  return `background: color-mix(in oklab, ${color}, var(--surface))`;
}

// A bar for each row's interval, on a scale that all `rows` share. `getEstimate` returns [value, interval].
function createIntervalColumn(rows, getEstimate, { format = formatPercent, includeZero = false } = {}) {
  const bounds = rows.flatMap((row) => getEstimate(row).flat());
  const [min, max] = computeExtent(includeZero ? [...bounds, 0] : bounds);
  const toOffset = (value) => 3 + (94 * (value - min)) / (max - min);
  const render = (row) => {
    const [value, interval] = getEstimate(row);
    const label = formatInterval(interval, format);
    return interval && h("div.range", { role: "img", "aria-label": label, title: label },
      includeZero && h("u", { style: `left: ${toOffset(0)}%` }),
      h("i", { style: `left: ${toOffset(interval[0])}%; right: ${100 - toOffset(interval[1])}%` }),
      h("b", { style: `left: ${toOffset(value)}%` }));
  };
  return { label: "95% interval", alignLeft: true, render };
}

const renderBounds = (interval, digits = 0) =>
  interval && h("small", { title: "95% interval" }, interval.map((bound) => formatPercent(bound, digits)).join("–"));

// The columns of a paired test, which `getTest` returns for a row.
function createTestColumns(rows, getTest, getAction) {
  const getEstimate = (row) => [getTest(row).difference, getTest(row).interval];
  const renderDifference = (row) => {
    const { difference, interval, significant } = getTest(row);
    return [h("strong", formatSigned(difference), significant && "*"), h("small", formatInterval(interval, formatSigned))];
  };
  const createColumn = (label, key, format) => (
    { label, ascending: true, getValue: (row) => getTest(row)[key], render: (row) => format(getTest(row)[key]) });
  return [
    { label: "Difference", getValue: (row) => getTest(row).difference, render: renderDifference, getAction },
    createIntervalColumn(rows, getEstimate, { format: formatSigned, includeZero: true }),
    createColumn("Adjusted p", "p_adjusted", formatPValue),
    createColumn("Detectable", "detectable_difference", formatPercent),
  ];
}

const TEST_HINT = "Paired differences in points. * is significant after adjusting for all the comparisons; " +
  "an interval is for its own pair. Detectable is the smallest true difference found with 80% power.";
