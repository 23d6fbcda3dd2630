// Shows the cards that cards.py describes. Strings become text nodes, or are escaped for Plotly.
"use strict";

const PAGE_ROWS = 10, PAPER_WIDTH = 660, HIGHLIGHT = "#e5702a";
const isDark = matchMedia("(prefers-color-scheme: dark)"), isTouched = matchMedia("(pointer: coarse)");
let isPrinting = false;

function html(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child != null && child !== false) node.append(child);
  return node;
}

function formatted(value) {
  if (typeof value !== "number") return value ?? "–";
  const size = Math.abs(value);
  const text = Number.isInteger(value) || size >= 1000 ? Math.round(value).toLocaleString("en")
    : size < 1e-3 ? value.toExponential(2) : value.toPrecision(4);
  return text.replace(/^-/, "−");
}

const note = (text) => html("p", { class: "muted" }, text);
const button = (title, onclick) => html("button", { onclick }, title);
const chooser = (title, names, choose) => html("label", {}, `${title} `, html("select",
  { onchange: (event) => choose(event.target.selectedIndex) }, names.map((name) => html("option", {}, name))));

// A folder's name has underscores or hyphens where a reader types spaces.
const searchable = (text) => text.normalize("NFKC").toLowerCase().replace(/[\s_-]+/g, " ").trim();

// Sorts by any column, and filters on the text. A screen gets one page of rows, and paper all.
function table({ titles, rows, total }) {
  const isText = titles.map((_, index) => rows.some((row) => typeof row[index] === "string"));
  const kind = (index) => ({ class: isText[index] ? "text" : "" });
  const body = html("tbody"), status = html("span", { role: "status" });
  let sorted = rows, query = "", page = 0, size = rows.length > 15 ? PAGE_ROWS : rows.length;
  const matches = (row) => row.some((cell) => typeof cell === "string" && searchable(cell).includes(query));
  const draw = () => {
    const kept = query ? sorted.filter(matches) : sorted;
    page = Math.max(0, Math.min(page, Math.ceil(kept.length / size) - 1));
    const start = page * size, shown = isPrinting ? sorted : kept.slice(start, start + size);
    body.replaceChildren(...shown.map((row) =>
      html("tr", {}, row.map((cell, index) => html("td", kind(index), formatted(cell))))));
    const [first, last, all] = [start + Math.min(1, shown.length), start + shown.length, kept.length].map(formatted);
    status.textContent = `${first}–${last} of ${all}`;
  };
  const sort = (index) => {
    const before = heads[index].getAttribute("aria-sort");
    const ascending = before ? before === "descending" : isText[index];
    for (const head of heads) head.removeAttribute("aria-sort");
    heads[index].setAttribute("aria-sort", ascending ? "ascending" : "descending");
    sorted = [...rows].sort(({ [index]: a }, { [index]: b }) => {
      if (a == null || b == null) return (a == null) - (b == null);
      const order = isText[index] ? String(a).localeCompare(b, "en", { numeric: true }) : a - b;
      return ascending ? order : -order;
    });
    page = 0;
    draw();
  };
  const heads = titles.map((title, index) => html("th", kind(index), button(title, () => sort(index))));
  const turn = (title, by) => button(title, () => { page += by; draw(); });
  const all = button("Show all", () => {
    size = size === PAGE_ROWS ? rows.length : PAGE_ROWS;
    all.textContent = size === PAGE_ROWS ? "Show all" : "Show fewer";
    draw();
    if (size === PAGE_ROWS) all.scrollIntoView({ block: "nearest" });
    else heads[0].firstChild.focus();
  });
  const search = html("input", { type: "search", placeholder: "Filter", "aria-label": "Filter the rows",
    oninput: () => { query = searchable(search.value); page = 0; draw(); } });
  const frame = html("div", { class: "scroll" }, html("table", {}, html("thead", {}, html("tr", {}, heads)), body));
  frame.redraw = draw;
  draw();
  return [
    frame,
    size < rows.length && html("div", { class: "controls" }, search, turn("Previous", -1), turn("Next", 1), all, status),
    total > rows.length && note(`These are ${formatted(rows.length)} of ${formatted(total)}.`),
  ];
}

// Plotly renders <a>, <b> and entities in any text, so every string of a figure is escaped.
function escaped(value) {
  if (typeof value === "string") return value.replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
  if (Array.isArray(value)) return value.map(escaped);
  if (value == null || typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([key, entry]) => [key, escaped(entry)]));
}

function template(dark) {
  const [paper, ink, muted, grid] = dark
    ? ["#181d28", "#e7eaf1", "#9aa3b5", "#2a3140"] : ["#ffffff", "#171c28", "#5f6879", "#e3e6ed"];
  const lines = { gridcolor: grid, zerolinecolor: grid, exponentformat: "power", minexponent: 6 };
  const axis = { ...lines, automargin: true, ticklabelstandoff: 4, title: { standoff: 8 } };
  const depth = { ...lines, showbackground: false, showspikes: false };
  const tag = { bgcolor: paper, bordercolor: muted, font: { color: ink }, arrowcolor: "#171c28", arrowwidth: 1.2 };
  const far = innerWidth < 600 ? 1.75 : 1;
  return { layout: {
    paper_bgcolor: paper, plot_bgcolor: paper, xaxis: axis, yaxis: axis,
    font: { color: muted, size: 12, family: getComputedStyle(document.body).fontFamily },
    margin: { l: 8, r: 8, t: 28, b: 8 }, hovermode: "closest", hoverlabel: { namelength: -1 },
    legend: { orientation: "h", yref: "container", y: 0, yanchor: "bottom", itemsizing: "constant" },
    modebar: { bgcolor: paper, color: muted, activecolor: ink },
    colorway: ["#3f76dd", "#2a9d6a", "#9d7bea", "#e0b91f", "#2cb5cf", "#e5566b", "#8fb339", "#e57fc4", "#b5835a"],
    annotationdefaults: { ...tag, borderpad: 3 },
    scene: { xaxis: depth, yaxis: depth, zaxis: depth, annotationdefaults: { ...tag, ax: 0, ay: -20, arrowhead: 0 },
      camera: { eye: { x: 0.6 * far, y: -1.45 * far, z: 0.75 * far }, center: { z: -0.25 } } },
    // A finger must be able to scroll the page. The toolbar has the zoom.
    dragmode: isTouched.matches ? false : "zoom",
  } };
}

const CONFIG = {
  showSendToCloud: false, // its button would upload the chart's data
  displaylogo: false, scrollZoom: false,
  modeBarButtonsToRemove: ["toImage", "select2d", "lasso2d", "autoScale2d", "resetCameraLastSave3d"],
};

// A figure's numbers, with a row for each point of each trace.
function valuesOf({ data, layout }) {
  const axes = layout.scene ?? layout, heatmap = data.find((trace) => trace.type === "heatmap");
  const middle = (ends, count, i) => (ends.length > count ? Math.sqrt(ends[i] * ends[i + 1]) : ends[i]);
  const rows = data.flatMap(({ type, name, x, y, z, text, marker }) => (type === "heatmap"
    ? z.flatMap((line, j) => line.flatMap((value, i) => (value == null ? []
      : [[name, null, middle(x, line.length, i), middle(y, z.length, j), value]])))
    : x.map((_, i) => [name, text?.[i], x[i], y[i], z?.[i], marker?.colorbar && marker.color[i]])));
  const titles = ["Series", "Name", axes.xaxis.title.text, axes.yaxis.title.text || "Class",
    axes.zaxis?.title.text ?? heatmap?.name, "error"];
  const isUsed = titles.map((_, index) => rows.some((row) => row[index] != null));
  const used = (cells) => titles.flatMap((_, index) => (isUsed[index] ? [cells[index]] : []));
  return { titles: used(titles), rows: rows.map(used) };
}

// A chart is drawn only near the screen: a browser has few WebGL contexts, and a page many jobs.
const nearScreen = new IntersectionObserver((entries) => {
  if (isPrinting) return;
  // Only a chart's last entry counts: Plotly fails if a chart is purged while it is being drawn.
  for (const [target, isIntersecting] of new Map(entries.map((entry) => [entry.target, entry.isIntersecting]))) {
    if (isIntersecting) target.redraw();
    else if (target.querySelector("canvas")) Plotly.purge(target);
  }
}, { rootMargin: "600px" });
const resized = new ResizeObserver((entries) => {
  for (const { target } of entries) if (target.data && target.isConnected && !isPrinting) target.redraw();
});

function chart(figure, title) {
  const { data, layout } = escaped(figure), { height = 300 } = layout;
  const plot = html("div", { class: layout.images ? "plot map" : "plot", role: "img", "aria-label": title });
  plot.redraw = () => {
    const width = isPrinting ? PAPER_WIDTH : plot.clientWidth;
    const own = { width, height: layout.scene || layout.images ? Math.min(height, 1.1 * width) : height };
    plot.style.minHeight = `${own.height}px`;
    own.template = template(isDark.matches && !isPrinting);
    Plotly.react(plot, data, { ...layout, ...plot.layout, ...own }, CONFIG).then(() => {
      // WebGL has dropped its picture by the time that the page is printed, so a copy lies behind it.
      const canvas = plot.querySelector("canvas");
      if (canvas) canvas.style.background = isPrinting ? `url(${canvas.toDataURL()}) 0 0 / 100% 100%` : "";
    });
  };
  plot.style.minHeight = `${height}px`;
  nearScreen.observe(plot);
  resized.observe(plot);

  const values = html("div");
  const showValues = button("Values", () => {
    const isOpen = values.hasChildNodes();
    values.replaceChildren(isOpen ? new DocumentFragment() : html("div", {}, table(valuesOf(figure))));
    showValues.setAttribute("aria-expanded", !isOpen);
  });
  showValues.setAttribute("aria-expanded", false);
  // As it is zoomed, and in the light colours, since it is meant for paper.
  const download = button("Download SVG", () => Plotly.downloadImage(
    { data, layout: { ...layout, ...plot.layout, template: template(false) } },
    { format: "svg", filename: title, width: plot.clientWidth, height: plot.clientHeight }));

  const classes = figure.data.flatMap((trace, index) => (trace.meta === "class" ? [index] : []))
    .sort((a, b) => figure.data[a].name.localeCompare(figure.data[b].name, "en", { numeric: true }));
  const highlight = (choice) => {
    const front = { line: { color: HIGHLIGHT, width: 2.5 }, opacity: 1, showlegend: true, mode: "lines+markers", zorder: 1 };
    classes.forEach((index, place) => {
      data[index] = { ...escaped(figure.data[index]), ...(place + 1 === choice && front) };
    });
    plot.redraw();
  };
  const names = ["none", ...classes.map((index) => figure.data[index].name)];
  return [plot, html("div", { class: "controls" }, data.length > 0 && showValues, download,
    classes.length > 1 && chooser("Highlight", names, highlight)), values];
}

function views({ title: question, named }, title) {
  const view = html("div", { class: "view" });
  const choose = (index) => {
    for (const plot of view.querySelectorAll(".plot")) Plotly.purge(plot);
    view.replaceChildren(...html("div", {}, blocks(named[index][1], title)).childNodes);
  };
  choose(0);
  const names = named.map(([name]) => name);
  return [named.length > 1 && html("div", { class: "controls choice" }, chooser(question, names, choose)), view];
}

const gallery = (images) => html("div", { class: "gallery" }, images.map(({ path, label, value, mistake, picture }) =>
  html("figure", {},
    picture ? html("img", { src: picture, alt: "" }) : html("div", { class: "absent" }, "no picture"),
    html("figcaption", {}, html("strong", {}, label),
      html("span", {}, formatted(value), mistake != null && `, taken for ${mistake}`),
      html("span", { class: "muted path" }, path)))));

const figures = (entries) => html("div", { class: "figures" }, entries.map(([name, value]) =>
  html("div", {}, html("span", {}, name), html("strong", {}, formatted(value)))));

const command = (text) => [note("This lists them all:"), html("code", { class: "command" }, text)];

const BLOCKS = { table, chart, views, gallery, figures, note, command };
const blocks = (list, title) => list.map((block) =>
  Object.entries(block).map(([kind, content]) => BLOCKS[kind](content, title)));

for (const [job, cards] of Object.entries(JSON.parse(document.getElementById("data").textContent))) {
  document.querySelector(`#job-${job} .cards`).append(...cards.map((card) =>
    html("div", { class: card.wide ? "card wide" : "card" },
      card.title && html("h3", {}, card.title), card.caption && note(card.caption),
      blocks(card.blocks, `${job} ${card.title}`))));
}

// Paper needs every chart and every row. A screen needs only the charts that are drawn.
function redraw(printing) {
  isPrinting = printing;
  for (const node of document.querySelectorAll(".plot, .scroll")) {
    if (printing || node.data || node.matches(".scroll")) node.redraw();
  }
}
addEventListener("beforeprint", () => redraw(true));
addEventListener("afterprint", () => redraw(false));
isDark.addEventListener("change", () => isPrinting || redraw(false));

// The page cannot be rewritten by a schedule that has stopped, so it watches the clock itself.
function showOverdue() {
  for (const notice of document.querySelectorAll("[data-due]")) {
    if (Date.now() > Date.parse(notice.dataset.due)) notice.hidden = false;
  }
}
showOverdue();
setInterval(showOverdue, 60_000);
