// The view state. Its only store is the URL fragment, so links, reloads and Back restore it.
//
// Rendering reads the state with getParam, inside `bind`. Event handlers write it with setParams
// and never touch the DOM. A binding runs again when a parameter that it read changes.

const parseFragment = () => new URLSearchParams(location.hash.slice(1));
const bindings = new Set();
let params = parseFragment();
let activeBinding = null;
let activeSection = null;

function getParam(name) {
  activeBinding?.dependencies.set(name, params.get(name));
  return params.get(name);
}

// A link may be edited, or come from another report: an unknown value gives `fallback`.
function getChoice(name, choices, fallback = null) {
  const value = getParam(name);
  return choices.includes(value) ? value : fallback;
}

const getCount = (name, minimum) => Math.max(Number.parseInt(getParam(name)) || 0, minimum);

// A null or empty value removes its parameter.
function buildFragment(changes) {
  const next = new URLSearchParams(params);
  for (const [name, value] of Object.entries(changes)) {
    if (value == null || value === "") next.delete(name);
    else next.set(name, value);
  }
  return `#${String(next).replace(/%2F|%3A/g, decodeURIComponent)}`;
}

// Consecutive changes with the same `undoGroup`, such as keystrokes, share one history entry.
function setParams(changes, undoGroup = null) {
  const fragment = buildFragment({ section: activeSection ?? params.get("section"), ...changes });
  if (fragment === buildFragment({})) return;
  const isContinuation = undoGroup !== null && history.state === undoGroup;
  history[isContinuation ? "replaceState" : "pushState"](undoGroup, "", fragment);
  refreshBindings();
}

function bind(element, update) {
  const binding = { element, update };
  bindings.add(binding);
  runBinding(binding);
  return element;
}

const bindContent = (element, render) => bind(element, () => setChildren(element, render()));

function runBinding(binding) {
  const parent = activeBinding;
  activeBinding = Object.assign(binding, { dependencies: new Map() });
  try {
    binding.update(binding.element);
  } finally {
    activeBinding = parent;
  }
}

// A parent precedes its children in `bindings`, so the children that it replaces never run.
function refreshBindings({ force = false } = {}) {
  params = parseFragment();
  for (const binding of [...bindings]) {
    const isStale = [...binding.dependencies].some(([name, value]) => params.get(name) !== value);
    if (!binding.element.isConnected) bindings.delete(binding);
    else if (force || isStale) runBinding(binding);
  }
}

const systemDarkQuery = matchMedia("(prefers-color-scheme: dark)");
const isDark = () => getChoice("theme", ["light", "dark"], systemDarkQuery.matches ? "dark" : "light") === "dark";

addEventListener("popstate", () => refreshBindings());
systemDarkQuery.addEventListener("change", () => refreshBindings({ force: true }));
// A copied link opens at the section that was used last.
for (const type of ["click", "input"]) {
  addEventListener(type, (event) => (activeSection = event.target.closest("section")?.id), { capture: true });
}
