// SVG charts. An axis is {title, values} and optionally log, integer, exact, ticks and format.
// A charting library would replace only the scales and marks, about a hundred lines, and would have
// to be vendored into every page: 50 kB for uPlot, and 490 kB for Observable Plot with D3.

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

const PAPER_WIDTH = 660;

// Drawn at the width that it is shown at, so that its text keeps its size on a phone.
function chart(xAxis, yAxis, draw, { height = 280 } = {}) {
  const frame = html("div", { class: "plot", tabindex: 0, role: "application", style: `min-height:${height}px`,
    "aria-label": `${yAxis.title} by ${xAxis.title}. The arrow keys read its values.` });
  const readout = html("p", { class: "readout", "aria-live": "polite" });
  let drawnWidth;
  onLayout(frame, () => {
    const width = isPrinting ? PAPER_WIDTH : frame.clientWidth;
    if (!width || width === drawnWidth) return;
    drawnWidth = width;
    const { picture, pen, series } = plot(xAxis, yAxis, draw, width, height);
    frame.replaceChildren(picture);
    readValues(frame, readout, pen, series);
  });
  return html("div", { class: "chart" }, frame, readout);
}

// The pointer, a tap or the arrow keys select one value, which is printed under the chart.
function readValues(frame, readout, { x, y }, series) {
  // The halo shows the ring on a mark of the ring's own colour.
  const rings = ["ring halo", "ring"].map((name) => svg("circle", { class: name, r: 0 }));
  frame.firstChild.append(...rings);
  readout.textContent = "";
  let at = null;
  const show = (place) => {
    if (!(at = place)) return;
    const { xs, ys, say } = series[at.row];
    for (const ring of rings) fill(ring, { cx: x(xs[at.index]), cy: y(ys[at.index]), r: 7 }, []);
    readout.textContent = say(at.index);
  };
  const nearest = (rows, distance) => {
    let best = null, least = Infinity;
    for (const row of rows) {
      for (const index of series[row].drawn) {
        const gap = distance(x(series[row].xs[index]), y(series[row].ys[index]));
        if (gap < least) [best, least] = [{ row, index }, gap];
      }
    }
    return best;
  };
  frame.onpointerdown = frame.onpointermove = (event) => {
    const box = frame.getBoundingClientRect(), [u, v] = [event.clientX - box.left, event.clientY - box.top];
    const isBars = series.length === 1 && series[0].isBars;
    show(nearest(series.keys(), (px, py) => Math.hypot(px - u, isBars ? 0 : py - v)));
  };
  frame.onkeydown = (event) => {
    const along = { ArrowLeft: -1, ArrowRight: 1, Home: -Infinity, End: Infinity }[event.key];
    const across = { ArrowDown: -1, ArrowUp: 1 }[event.key];
    if (!series.length || !(along || across)) return;
    event.preventDefault();
    const { row, index } = at ?? { row: 0, index: null }, { drawn, xs } = series[row];
    if (along || !at) {
      const next = drawn.indexOf(index) + (along ?? 0);
      show({ row, index: drawn[Math.max(0, Math.min(drawn.length - 1, next))] });
    } else {
      show(nearest([(row + across + series.length) % series.length], (px) => Math.abs(px - x(xs[index]))));
    }
  };
}

function plot(xAxis, yAxis, draw, width, height) {
  const top = 10, bottom = height - 42, y = scale(yAxis, bottom, top);
  const yTexts = y.ticks.map(yAxis.format ?? tickText);
  const left = 28 + 7.2 * Math.max(2, ...yTexts.map((text) => text.length)), right = width - 18;
  const x = scale(xAxis, left, right), series = [];
  const label = (text, attributes) => svg("text", { "text-anchor": "middle", ...attributes }, text);
  const isDrawn = (at, value) => known(at) && known(value) && known(x(at)) && known(y(value));
  const pen = {
    x, y,
    // Registers values for the readout. `say` gives the text of the one at an index.
    values(xs, ys, say, isBars = false) {
      const drawn = [...xs.keys()].filter((i) => isDrawn(xs[i], ys[i])).sort((a, b) => xs[a] - xs[b]);
      if (drawn.length) series.push({ xs, ys, say, drawn, isBars });
    },
    line(xs, ys, stroke, extra = {}) {
      let path = "", joined = false;
      xs.forEach((at, i) => {
        const drawn = isDrawn(at, ys[i]);
        if (drawn) path += `${joined ? "L" : "M"}${x(at)} ${y(ys[i])}${joined ? "" : "h0"}`;
        joined = drawn;
      });
      return svg("path", { d: path, fill: "none", stroke, "stroke-width": 2,
        "stroke-linejoin": "round", "stroke-linecap": "round", ...extra });
    },
    // One path holds thousands of dots at the cost of one element.
    dots(xs, ys, stroke, size, opacity = 1) {
      const path = xs.map((at, i) => (isDrawn(at, ys[i]) ? `M${x(at)} ${y(ys[i])}h0` : ""));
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
      return label(text.length > 18 ? `${text.slice(0, 17)}…` : text, { class: "name",
        x: x(at) + (flipped ? -8 : 8), y: y(value) + 4, "text-anchor": flipped ? "end" : "start" });
    },
  };
  let taken = -Infinity;
  const picture = svg("svg", { viewBox: `0 0 ${width} ${height}`, "aria-hidden": true },
    y.ticks.map((tick, i) => [
      svg("path", { class: "grid", d: `M${left} ${y(tick)}H${right}` }),
      label(yTexts[i], { x: left - 7, y: y(tick) + 4, "text-anchor": "end" }),
    ]),
    x.ticks.map((tick) => {
      const text = (xAxis.format ?? tickText)(tick) ?? "", half = 3.7 * text.length;
      const fits = x(tick) - half > taken && x(tick) + half < width + 2;
      if (fits) taken = x(tick) + half + 6;
      return [svg("path", { class: "grid", d: `M${x(tick)} ${bottom}v5` }),
        fits && label(text, { x: x(tick), y: bottom + 18 })];
    }),
    label(xAxis.title, { x: (left + right) / 2, y: height - 4 }),
    label(yAxis.title, { transform: `translate(11 ${(top + bottom) / 2}) rotate(-90)` }),
    svg("g", { class: "marks" }, draw(pen)));
  return { picture, pen, series };
}

const DASHED = { "stroke-dasharray": "5 5", "stroke-width": 1.5 };

function histogram({ low, step, counts }, mean, colour) {
  const edge = (bin) => low + bin * step, ends = [low, edge(counts.length)];
  return chart({ title: "exponent, per layer", values: ends },
    { title: "images", values: [0, ...counts], integer: true },
    (pen) => [
      counts.map((count, bin) => pen.box(edge(bin + 0.05), edge(bin + 0.95), 0, count, colour)),
      pen.upright(mean, INK),
      pen.values(counts.map((_, bin) => edge(bin + 0.5)), counts, (bin) =>
        `${whole(counts[bin])} from ${number(edge(bin))} to ${number(edge(bin + 1))}`, true),
    ], { height: 240 });
}
