// DOM construction. Text enters the page only as text nodes, never as markup.

// Hyperscript: h("tag.class", optionalAttributes, ...children).
function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  if (children[0]?.constructor === Object) {
    for (const [name, value] of Object.entries(children.shift())) {
      if (name.startsWith("on")) element[name] = value;
      else if (value != null && value !== false) element.setAttribute(name, value);
    }
  }
  return setChildren(element, children);
}

function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

// `hint` is a sentence, or an array of sentences whose falsy entries are skipped.
const renderPanel = (title, hint, ...body) =>
  h("div.panel", h("h3", title), h("p.hint", [hint].flat().filter(Boolean).join(" ")), body);

const renderButton = (label, onclick, className = "control") =>
  h(`button.${className}`, { type: "button", onclick }, label);

const renderDetails = (title, text) => text && h("details", h("summary", title), h("pre", { tabindex: 0 }, text));

// Model names differ in their last segments, so they wrap at separators and are never truncated.
const splitName = (name) => name.split(/(?<=[/,+])/);
const renderName = (name) => splitName(name).flatMap((segment) => [segment, h("wbr")]);

// A select for the parameter `param`. `options` are [value, label] pairs. `resets` are parameters to clear.
function renderSelect(label, param, options, { fallback = options[0][0], resets = {} } = {}) {
  const values = options.map(([value]) => value);
  const onchange = () => setParams({ ...resets, [param]: values[select.selectedIndex] });
  const select = h("select", { "aria-label": label, onchange }, options.map(([, text]) => h("option", text)));
  bind(select, () => (select.selectedIndex = values.indexOf(getChoice(param, values, fallback))));
  return h("label", h("span", label), select);
}

const DEBOUNCE_MS = 150;

function renderSearchInput(label, param, resets = {}) {
  let timer;
  const oninput = () => {
    clearTimeout(timer);
    timer = setTimeout(() => setParams({ ...resets, [param]: input.value }, param), DEBOUNCE_MS);
  };
  const input = h("input", { type: "search", placeholder: label, "aria-label": label, oninput });
  return bind(input, () => (input.value = getParam(param) ?? ""));
}

const getQuery = (param) => (getParam(param) ?? "").trim().toLowerCase();
