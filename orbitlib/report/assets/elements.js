// Elements, numbers and layout. Strings only ever become text nodes, never markup.

const BLUE = "var(--blue)", ORANGE = "var(--orange)", GREY = "var(--grey)", INK = "var(--ink)";
const PALETTE = ["#4c86ec", "#f08a3c", "#35b37e", "#e5566b", "#9d7bea", "#e0b91f", "#2cb5cf",
  "#e57fc4", "#8fb339", "#b5835a", "#98a0b0"];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}
const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const known = Number.isFinite;
const className = (label) => label ?? "(no label)";
const whole = (value) => (known(value) ? value.toLocaleString("en") : "–");
const percent = (value) => (known(value)
  ? `${value && value < 0.01 ? (100 * value).toPrecision(2) : (100 * value).toFixed(1)}%` : "–");
const signed = (value) => (value > 0 ? "+" : "") + number(value, 3);

function number(value, digits = 4) {
  if (!known(value)) return "–";
  if (value === 0) return "0";
  const size = Math.abs(value);
  const text = size < 1e-3 || size >= 1e7 ? value.toExponential(Math.min(digits, 3) - 1)
    : size >= 10 ** (digits - 1) ? whole(Math.round(value)) : value.toPrecision(digits);
  return text.replace(/^-/, "−");
}

const note = (text) => html("p", { class: "muted" }, text);
const card = (title, caption, ...content) =>
  html("div", { class: "card" }, html("h3", {}, title), caption ? note(caption) : null, ...content);

function wide(node) {
  node.classList.add("wide");
  return node;
}

function figures(entries) {
  return html("div", { class: "card wide figures" }, entries.filter(Boolean).map(([name, value]) =>
    html("div", {}, html("span", {}, name), html("strong", {}, value))));
}

function legend(entries) {
  return html("div", { class: "legend" }, entries.filter(Boolean).map(([name, colour]) =>
    html("span", {}, html("i", { style: `background:${colour}` }), name)));
}

function ramp(low, colours, high) {
  const style = `background:linear-gradient(90deg,${colours.join()})`;
  return html("div", { class: "legend" },
    html("span", {}, low, html("i", { class: "ramp", style }), high));
}

// `count` colours, evenly spaced along [red, green, blue] stops.
function blend(stops, count) {
  return Array.from({ length: count }, (_, index) => {
    const at = (index / (count - 1)) * (stops.length - 1);
    const left = Math.min(Math.floor(at), stops.length - 2);
    const mixed = stops[left].map((v, band) => v + (stops[left + 1][band] - v) * (at - left));
    return `rgb(${mixed.map(Math.round)})`;
  });
}

function chooser(title, names, onchoose) {
  return html("label", {}, `${title} `, html("select",
    { onchange: (event) => onchoose(event.target.selectedIndex) },
    names.map((name) => html("option", {}, name))));
}

// A view that is drawn again for the entry that the reader picks.
function switcher(title, names, draw) {
  const view = html("div", {}, draw(0));
  const choose = (index) => view.replaceChildren(html("div", {}, draw(index)));
  return [names.length > 1 && html("div", { class: "controls choice" }, chooser(title, names, choose)), view];
}

// A command to paste into a shell. One tap selects all of it.
const command = (text) => html("code", { class: "command" }, text);

const isPrinted = matchMedia("print");
const relayouts = new Map();
let isPrinting = false;

// Calls `draw` whenever a node has another width, and when the page goes to paper or back.
function onLayout(node, draw) {
  relayouts.set(node, draw);
  resizes.observe(node);
}
const resizes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    if (target.isConnected) relayouts.get(target)();
    else if (relayouts.delete(target)) resizes.unobserve(target);
  }
});

function setPrinting(printing) {
  if (printing === isPrinting) return;
  isPrinting = printing;
  for (const details of document.querySelectorAll("details")) details.open = printing;
  for (const draw of relayouts.values()) draw();
}
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
isPrinted.addEventListener("change", () => setPrinting(isPrinted.matches));
