// Elements, numbers and tables. Strings only ever become text nodes, never markup.

const BLUE = "var(--blue)", ORANGE = "var(--orange)", GREY = "var(--grey)", INK = "var(--ink)";
const PALETTE = ["#4c86ec", "#f08a3c", "#35b37e", "#e5566b", "#9d7bea", "#e0b91f", "#2cb5cf",
  "#e57fc4", "#8fb339", "#b5835a", "#98a0b0"];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "tip") node.tip = value;
    else if (name.startsWith("on")) node[name] = value;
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
const percent = (value) => (known(value) ? `${(100 * value).toFixed(1)}%` : "–");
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
  return html("div", { class: "card wide figures" }, entries.map(([name, value]) =>
    html("div", {}, html("span", {}, name), html("strong", {}, value))));
}

function legend(entries) {
  return html("div", { class: "legend" }, entries.map(([name, colour]) =>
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
  return [names.length > 1 && html("div", { class: "controls" }, chooser(title, names, choose)), view];
}

const column = (title, key, format = number) => ({ title, key, show: (row) => format(row[key]) });
const textColumn = (title, key, format = (text) => text ?? "–") =>
  ({ ...column(title, key, format), text: true });
const CLASS_COLUMN = textColumn("Class", "label", className);

// Sorts by any column, and filters on the first. Only one page of rows is in the document.
function table(columns, rows, pageSize = 10) {
  let sorted = rows, query = "", page = 0;
  const body = html("tbody"), status = html("span");
  const draw = () => {
    const kept = query ? sorted.filter((row) => columns[0].show(row).toLowerCase().includes(query))
      : sorted;
    page = Math.max(0, Math.min(page, Math.ceil(kept.length / pageSize) - 1));
    const start = page * pageSize, shown = kept.slice(start, start + pageSize);
    body.replaceChildren(...shown.map((row) => html("tr", {}, columns.map((entry) =>
      html("td", { class: entry.text ? "text" : "" }, entry.show(row))))));
    status.textContent = `${whole(start + Math.min(1, shown.length))}–${whole(start + shown.length)
    } of ${whole(kept.length)}`;
  };
  const sort = ({ key, text }, head) => {
    const before = head.getAttribute("aria-sort");
    const ascending = before ? before === "descending" : text;
    for (const other of heads) other.removeAttribute("aria-sort");
    head.setAttribute("aria-sort", ascending ? "ascending" : "descending");
    sorted = [...rows].sort(({ [key]: a }, { [key]: b }) => {
      if (a == null || b == null) return (a == null) - (b == null);
      const order = typeof a === "string" ? a.localeCompare(b, "en", { numeric: true }) : a - b;
      return ascending ? order : -order;
    });
    page = 0;
    draw();
  };
  const heads = columns.map((entry, index) => html("th", { class: entry.text ? "text" : "" },
    html("button", { onclick: () => sort(entry, heads[index]) }, entry.title)));
  const turn = (title, by) => html("button", { onclick: () => { page += by; draw(); } }, title);
  const search = html("input", {
    type: "search", placeholder: `Filter by ${columns[0].title.toLowerCase()}`,
    oninput: () => { query = search.value.toLowerCase(); page = 0; draw(); },
  });
  draw();
  return [
    html("div", { class: "scroll" }, html("table", {}, html("thead", {}, html("tr", {}, heads)), body)),
    rows.length > pageSize
      && html("div", { class: "controls" }, search, turn("Previous", -1), turn("Next", 1), status),
  ];
}

function showTip(event) {
  const tip = document.getElementById("tip");
  tip.hidden = !event.target.tip;
  if (tip.hidden) return;
  tip.textContent = event.target.tip;
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
}
