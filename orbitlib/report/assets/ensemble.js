// The cards of an ensemble run.

const PHASE_COLOURS = blend(
  [[28, 66, 150], [132, 168, 232], [244, 244, 246], [244, 170, 116], [190, 62, 14]], 101);
const DEAD_COLOUR = "#454b59";

function ensembleCards({ diagrams }) {
  if (!diagrams.length) return [wide(card("Phase diagram", "This run has no cells."))];
  return diagrams.flatMap((diagram) => [phaseDiagram(diagram), phaseCurves(diagram)]);
}

const distinct = (cells, key) => [...new Set(cells.map((cell) => cell[key]))].sort((a, b) => a - b);

// Borders half-way between values on a logarithmic axis, and as far again beyond the ends.
function borders(values) {
  const inner = values.slice(1).map((value, i) => Math.sqrt(value * values[i]));
  if (!inner.length) return [values[0] / 1.4, values[0] * 1.4];
  return [values[0] ** 2 / inner[0], ...inner, values.at(-1) ** 2 / inner.at(-1)];
}

function readCells(pen, cells, upward) {
  const say = (cell) => `width ${cell.width}, variance ${number(cell.variance)}: exponent ${cell.dead ? "−∞"
    : `${number(cell.exponent, 3)} ± ${number(cell.standard_error, 2)}`
  }, mean field ${number(cell.mean_field, 3)}`;
  pen.values(cells.map((cell) => cell.variance), cells.map((cell) => cell[upward]), (i) => say(cells[i]));
}

function phaseDiagram({ activation, critical, cells }) {
  const variances = distinct(cells, "variance"), widths = distinct(cells, "width");
  const xs = borders(variances), ys = borders(widths);
  const place = (cell) => [variances.indexOf(cell.variance), widths.indexOf(cell.width)];
  const grid = new Map(cells.map((cell) => [String(place(cell)), cell]));
  const [low, high] = extent([0, ...cells.map((cell) => cell.exponent)]);
  // Each sign has its own scale: saturated networks contract far faster than any expands.
  const colour = ({ exponent, dead }) => {
    if (!known(exponent)) return dead ? DEAD_COLOUR : "none";
    const depth = exponent && Math.sqrt(exponent / (exponent > 0 ? high : low));
    return PHASE_COLOURS[Math.round(50 + 50 * Math.sign(exponent) * depth)];
  };
  const marked = critical > xs[0] && critical < xs.at(-1);
  const diagram = chart({ title: "weight variance σ²", values: xs, log: true, exact: true },
    { title: "width", values: ys, log: true, exact: true, ticks: widths.length < 15 ? widths : null },
    (pen) => [
      cells.map((cell) => {
        const [i, j] = place(cell);
        return pen.box(xs[i], xs[i + 1], ys[j], ys[j + 1], colour(cell), { "shape-rendering": "crispEdges" });
      }),
      widths.map((width) => readCells(pen, cells.filter((cell) => cell.width === width), "width")),
      cells.map((cell) => {
        const [i, j] = place(cell);
        const differs = (at) => grid.has(String(at)) && grid.get(String(at)).chaotic !== cell.chaotic;
        return [
          differs([i + 1, j]) && pen.line([xs[i + 1], xs[i + 1]], [ys[j], ys[j + 1]], "#171c28"),
          differs([i, j + 1]) && pen.line([xs[i], xs[i + 1]], [ys[j + 1], ys[j + 1]], "#171c28"),
        ];
      }),
      marked && pen.upright(critical, "var(--green)", { class: "mean-field", "stroke-width": 2.5 }),
    ], { height: 340 });
  return card(`Phase diagram: ${activation}`,
    "The largest exponent. The solid line bounds the cells in which it is above zero beyond chance.", diagram,
    ramp(`stable ${number(low, 2)}`, PHASE_COLOURS, `${signed(high)} chaotic`),
    legend([
      known(critical) && [`mean-field boundary, σ² = ${number(critical, 3)}`, "var(--green)"],
      cells.some((cell) => cell.dead) && ["a network dies: −∞", DEAD_COLOUR],
    ].filter(Boolean)));
}

function phaseCurves({ activation, cells }) {
  const widths = distinct(cells.filter((cell) => known(cell.exponent)), "width");
  const shown = widths.filter((_, i) => (widths.length - 1 - i) % Math.ceil(widths.length / 6) === 0);
  const theory = [...new Map(cells.map((cell) => [cell.variance, cell.mean_field]))]
    .sort((a, b) => a[0] - b[0]);
  const [low, high] = extent([0, ...cells.flatMap((cell) => [cell.exponent, cell.mean_field])]);
  const floor = Math.max(low, -Math.max(1, high));
  const trace = (pen, rows, colour, extra) => pen.line(rows.map((row) => row[0]),
    rows.map((row) => (row[1] >= floor ? row[1] : null)), colour, extra);
  return card(`Against mean field: ${activation}`,
    "Wider networks follow the infinite-width theory further.",
    chart({ title: "weight variance σ²", values: theory.map((row) => row[0]), log: true },
      { title: "largest exponent", values: [floor, high] },
      (pen) => [
        pen.across(0, GREY), trace(pen, theory, INK, DASHED),
        shown.map((width, index) => trace(pen, cells.filter((cell) => cell.width === width)
          .map((cell) => [cell.variance, cell.exponent]), PALETTE[index])),
        shown.map((width) => readCells(pen,
          cells.filter((cell) => cell.width === width && cell.exponent >= floor), "exponent")),
      ], { height: 340 }),
    legend([...shown.map((width, index) => [`width ${width}`, PALETTE[index]]), ["mean field", INK]]));
}
