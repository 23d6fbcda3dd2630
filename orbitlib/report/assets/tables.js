// Tables. A column is {title, key, show}, and with `text` it is set left and can be searched.

const column = (title, key, format = number) => ({ title, key, show: (row) => format(row[key]) });
const textColumn = (title, key, format = (text) => text ?? "–") =>
  ({ ...column(title, key, format), text: true });
const CLASS_COLUMN = textColumn("Class", "label", className);
const ifAny = (rows, entry) => rows.some((row) => row[entry.key] != null) && entry;
const intervalText = (format = number) => ({ title: "95% interval", key: "ci_low",
  show: (row) => (known(row.ci_low) ? `${format(row.ci_low)} to ${format(row.ci_high)}` : "–") });

// Draws each row's values as bars of a common scale.
function barColumn(title, rows, bars) {
  const top = extent([0, ...rows.flatMap((row) => bars.map(([key]) => row[key]))])[1];
  const thickness = 18 / bars.length;
  const show = (row) => svg("svg", { class: "bars" }, bars.map(([key, colour], index) =>
    known(row[key]) && svg("rect", { y: index * thickness + 1, height: thickness - 2, rx: 2,
      width: `${Math.max(0.5, (100 * row[key]) / top)}%`, fill: colour })));
  return { title, key: bars[0][0], show };
}

// Draws each row's `key` and its interval on a common scale. An arrow marks an interval that goes
// on beyond it, since one class of two images would otherwise squeeze all the others to a dot.
function intervalColumn(title, rows, key, reference) {
  const [least, most] = extent([reference, ...rows.map((row) => row[key])]), span = most - least;
  const ends = extent([least, most, ...rows.flatMap((row) => [row.ci_low, row.ci_high])]);
  const low = Math.max(ends[0], least - span), high = Math.min(ends[1], most + span);
  const x = (value) => `${7 + 86 * Math.max(0, Math.min(1, (value - low) / (high - low)))}%`;
  const arrow = (value, d) => svg("svg", { x: x(value), y: 9, class: "clipped" }, svg("path", { d, fill: BLUE }));
  const show = (row) => svg("svg", { class: "bars" },
    svg("line", { x1: x(reference), x2: x(reference), y2: 18, stroke: GREY, "stroke-dasharray": "3 2" }),
    known(row.ci_low) && known(row.ci_high) && [
      svg("line", { x1: x(row.ci_low), x2: x(row.ci_high), y1: 9, y2: 9, stroke: BLUE, opacity: 0.35,
        "stroke-width": 5 }),
      row.ci_low < low && arrow(low, "M0 -5v10l-6 -5z"), row.ci_high > high && arrow(high, "M0 -5v10l6 -5z"),
    ],
    known(row[key]) && svg("circle", { cx: x(row[key]), cy: 9, r: 3.5, fill: BLUE }));
  return { title, key, show };
}

// A folder's name has underscores or hyphens where a reader types spaces.
const searchable = (text) => text.normalize("NFKC").toLowerCase().replace(/[\s_-]+/g, " ").trim();

// Sorts by any column, and filters on the text. A screen gets one page of rows, and paper all.
function table(entries, rows, pageSize = 10) {
  const columns = entries.filter(Boolean), body = html("tbody"), status = html("span", { role: "status" });
  let sorted = rows, query = "", page = 0, size = pageSize, wasPrinting = false;
  const matches = (row) => columns.some(({ text, show }) => {
    const cell = text ? show(row) : "";
    return searchable(cell.textContent ?? cell).includes(query);
  });
  const draw = () => {
    const kept = query ? sorted.filter(matches) : sorted;
    page = Math.max(0, Math.min(page, Math.ceil(kept.length / size) - 1));
    const start = page * size, shown = isPrinting ? sorted : kept.slice(start, start + size);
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
  const all = html("button", { onclick: () => {
    size = size === pageSize ? rows.length : pageSize;
    all.textContent = size === pageSize ? "Show all" : "Show fewer";
    draw();
    if (size === pageSize) all.scrollIntoView({ block: "nearest" });
    else frame.querySelector("th button").focus();
  } }, "Show all");
  const search = html("input", { type: "search", placeholder: "Filter", "aria-label": "Filter the rows",
    oninput: () => { query = searchable(search.value); page = 0; draw(); } });
  const frame = html("div", { class: "scroll" },
    html("table", {}, html("thead", {}, html("tr", {}, heads)), body));
  onLayout(frame, () => {
    if (wasPrinting !== isPrinting) draw();
    wasPrinting = isPrinting;
  });
  draw();
  return [frame, rows.length > pageSize
    && html("div", { class: "controls" }, search, turn("Previous", -1), turn("Next", 1), all, status)];
}
