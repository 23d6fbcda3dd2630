// SVG charts. An axis is {title, values} and optionally log, integer, exact, ticks and format.

function extent(values) {
  let low = Infinity, high = -Infinity;
  for (const value of values) {
    if (known(value)) { low = Math.min(low, value); high = Math.max(high, value); }
  }
  if (low > high) return [0, 1];
  const pad = Math.abs(low) / 10 || 1;
  return low === high ? [low - pad, high + pad] : [low, high];
}

function evenTicks(low, high, count, integer) {
  const rough = (high - low) / count, power = 10 ** Math.floor(Math.log10(rough));
  const step = Math.max(integer ? 1 : 0, [1, 2, 5, 10].find((m) => m * power >= rough * 0.8) * power);
  const ticks = [];
  for (let k = Math.ceil(low / step); k * step <= high && ticks.length < 30; k++) ticks.push(k * step);
  return ticks;
}

function logTicks(low, high) {
  if (high - low < 0.7) return evenTicks(10 ** low, 10 ** high, 5);
  const ticks = [];
  for (let power = Math.floor(low); power <= high; power += Math.ceil((high - low) / 8)) {
    for (const m of high - low > 3 ? [1] : [1, 2, 5]) ticks.push(m * 10 ** power);
  }
  return ticks.filter((tick) => Math.log10(tick) >= low && Math.log10(tick) <= high);
}

function tickText(value) {
  const size = Math.abs(value), tidy = +value.toPrecision(8);
  const text = size && (size < 1e-3 || size >= 1e6) ? tidy.toExponential() : String(tidy);
  return text.replace(/^-/, "−");
}

// A function from values to pixels between `from` and `to`, with the ticks that suit it.
function scale(axis, from, to) {
  const warp = axis.log ? Math.log10 : (value) => value;
  let [low, high] = extent(axis.values.filter(known).map(warp));
  const pad = axis.exact ? 0 : (high - low) * 0.04;
  if (low !== 0 || axis.log) low -= pad;
  high += pad;
  const place = (value) => +(from + ((warp(value) - low) / (high - low)) * (to - from)).toFixed(1);
  place.ticks = axis.ticks ?? (axis.log ? logTicks(low, high)
    : evenTicks(low, high, Math.abs(to - from) / (to > from ? axis.room ?? 85 : 48), axis.integer));
  return place;
}

function chart(xAxis, yAxis, draw, { width = 550, height = 280 } = {}) {
  const left = 66, right = width - 16, top = 10, bottom = height - 42;
  const x = scale(xAxis, left, right), y = scale(yAxis, bottom, top);
  const label = (text, attributes) => svg("text", { "text-anchor": "middle", ...attributes }, text);
  const pen = {
    x, y,
    line(xs, ys, stroke, extra = {}) {
      let path = "", joined = false;
      xs.forEach((at, i) => {
        const drawn = known(at) && known(ys[i]) && known(x(at)) && known(y(ys[i]));
        if (drawn) path += `${joined ? "L" : "M"}${x(at)} ${y(ys[i])}${joined ? "" : "h0"}`;
        joined = drawn;
      });
      return svg("path", { d: path, fill: "none", stroke, "stroke-width": 2,
        "stroke-linejoin": "round", "stroke-linecap": "round", ...extra });
    },
    // One path holds thousands of dots at the cost of one element.
    dots(xs, ys, stroke, size, opacity) {
      const path = xs.map((at, i) => (known(at) && known(ys[i]) ? `M${x(at)} ${y(ys[i])}h0` : ""));
      return svg("path", { d: path.join(""), stroke, opacity, "stroke-width": size,
        "stroke-linecap": "round" });
    },
    dot: (at, value, colour, extra = {}) =>
      svg("circle", { cx: x(at), cy: y(value), r: 4, fill: colour, ...extra }),
    box: (x0, x1, y0, y1, colour, extra = {}) => svg("rect", { x: x(x0), y: y(y1),
      width: Math.max(0, x(x1) - x(x0)), height: Math.max(0, y(y0) - y(y1)), fill: colour, ...extra }),
    across: (value, stroke) =>
      svg("path", { d: `M${left} ${y(value)}H${right}`, stroke, "stroke-dasharray": "5 4" }),
    upright: (value, stroke, extra = {}) =>
      svg("path", { d: `M${x(value)} ${top}V${bottom}`, stroke, "stroke-dasharray": "5 4", ...extra }),
    name(at, value, text) {
      const flipped = x(at) > (left + right) / 2;
      return label(text.length > 26 ? `${text.slice(0, 25)}…` : text, { class: "name",
        x: x(at) + (flipped ? -8 : 8), y: y(value) + 4, "text-anchor": flipped ? "end" : "start" });
    },
  };
  return html("div", { class: "chart" }, svg("svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": `${yAxis.title} by ${xAxis.title}` },
    y.ticks.map((tick) => [
      svg("path", { class: "grid", d: `M${left} ${y(tick)}H${right}` }),
      label((yAxis.format ?? tickText)(tick), { x: left - 7, y: y(tick) + 4, "text-anchor": "end" }),
    ]),
    x.ticks.map((tick) => [
      svg("path", { class: "grid", d: `M${x(tick)} ${bottom}v5` }),
      label((xAxis.format ?? tickText)(tick), { x: x(tick), y: bottom + 18 }),
    ]),
    label(xAxis.title, { x: (left + right) / 2, y: height - 4 }),
    label(yAxis.title, { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }),
    svg("g", { class: "marks" }, draw(pen))));
}

const DASHED = { "stroke-dasharray": "5 5", "stroke-width": 1.5 };

function histogram({ low, step, counts }, mean, colour) {
  const edge = (bin) => low + bin * step, ends = [low, edge(counts.length)];
  return chart({ title: "exponent, per layer", values: ends },
    { title: "images", values: [0, ...counts], integer: true },
    (pen) => [
      counts.map((count, bin) => pen.box(edge(bin + 0.05), edge(bin + 0.95), 0, count, colour,
        { tip: `${whole(count)} from ${number(edge(bin))} to ${number(edge(bin + 1))}` })),
      pen.upright(mean, INK),
    ], { height: 240 });
}

// A table column that draws each row's values as bars of a common scale.
function barColumn(title, rows, bars, width = 220) {
  const top = extent([0, ...rows.flatMap((row) => bars.map(([key]) => row[key]))])[1];
  const thickness = 16 / bars.length;
  const show = (row) => svg("svg", { width, height: 16 }, bars.map(([key, colour], index) =>
    known(row[key]) && svg("rect", { y: index * thickness + 1, height: thickness - 2, rx: 2,
      width: Math.max(1, (width * row[key]) / top), fill: colour })));
  return { title, key: bars[0][0], show, text: true };
}

// A table column that draws each row's `key` and its interval on a common scale.
function intervalColumn(title, rows, key, reference) {
  const [low, high] = extent([reference, ...rows.map((row) => row[key])]), pad = (high - low) / 3;
  const x = scale({ values: [low - pad, high + pad], exact: true }, 0, 220);
  const show = (row) => svg("svg", { width: 220, height: 18 },
    svg("path", { d: `M${x(reference)} 0v18`, stroke: GREY, "stroke-dasharray": "3 2" }),
    known(row.ci_low) && known(row.ci_high) && svg("path",
      { d: `M${x(row.ci_low)} 9H${x(row.ci_high)}`, stroke: BLUE, opacity: 0.35, "stroke-width": 5 }),
    known(row[key]) && svg("circle", { cx: x(row[key]), cy: 9, r: 3.5, fill: BLUE }));
  return { title, key, show, text: true };
}

const INTERVAL_COLUMN = { title: "95% interval", key: "ci_low",
  show: (row) => (known(row.ci_low) ? `${number(row.ci_low)} to ${number(row.ci_high)}` : "–") };
