// The cards of a fit run.

function manifoldCards(data) {
  const { overall } = data;
  const scenes = data.scenes.filter((scene) => scene.points.length || scene.vertices.length);
  const timed = scenes.filter((scene) => scene.times);
  const curves = data.curves.filter((curve) => curve.history.length);
  const length = (value, digits) => withUnit(number(value, digits), known(value) && overall.unit);
  return [
    terrainCards(data.terrain, overall.unit),
    figures([
      ["Points", whole(overall.points)],
      ["Dimension", `${whole(overall.dim)} of ${whole(overall.columns ?? scenes[0]?.width)}`],
      overall.charts && ["Charts", whole(overall.charts)],
      ["Relative error", percent(overall.relative_error)],
      ["Held-out error", length(overall.test_error, 3)],
      known(overall.vertical_rmse) && ["Vertical RMSE", length(overall.vertical_rmse, 3)],
      overall.covered < 0.995 && known(overall.covered) && ["Over the scan", percent(overall.covered)],
      known(overall.local_pca_error) && ["Local PCA's error", length(overall.local_pca_error, 3)],
      ["PCA's error", length(overall.pca_error, 3)],
      ["Training error", length(overall.train_error, 3)],
      ["Integration error", length(overall.flow_error, 2)],
    ]),
    cloudCards(data, scenes),
    overall.charts ? [baselineCard(overall), chartTable(data)] : [
      card("Times", "Where the encoder puts each point along the first flows.", timed.length
        ? switcher("Class", viewNames(timed), (i) => timesChart(timed[i])) : note("This run kept none.")),
      card("Learning curve", "Mean distance to the manifold during the fit.", curves.length
        ? switcher("Class", viewNames(curves), (i) => learningCurve(curves[i].history))
        : note("This run trained nothing.")),
    ],
    data.classes.length > 0 && errorTable(data),
    overall.fits > 1 && fitTable(data),
  ];
}

const viewNames = (views) => views.map((view) => (view.whole ? "all classes" : className(view.label)));

// The view and the table of the worst points, in which a ring and its row have one number.
function cloudCards({ overall, curves, worst }, scenes) {
  const rows = worst.map((row, index) => ({ ...row, rank: index + 1 }));
  const buttons = new Map(rows.map(({ rank }) => [rank, html("button",
    { "aria-pressed": false, "aria-label": `Show point ${rank}`, onclick: () => reveal(rank) }, rank)]));
  let view, shown;
  const choose = (rank) => {
    const row = rows[rank - 1];
    for (const [own, button] of buttons) button.setAttribute("aria-pressed", own === rank);
    view.choose(rank, row ? `${rank}: row ${row.row} of ${row.source}, error ${number(row.error)}` : "");
  };
  const reveal = (rank) => {
    if (!shown.ranks.includes(rank)) {
      const select = viewCard.querySelector("select");
      select.selectedIndex = scenes.findIndex((scene) => scene.ranks.includes(rank));
      select.onchange({ target: select });
    }
    choose(rank);
    const canvas = viewCard.querySelector("canvas");
    canvas.scrollIntoView({ block: "nearest" });
    canvas.focus({ preventScroll: true });
  };
  const draw = (index) => {
    view = cloudView(shown = scenes[index], choose);
    return [view.content, sceneNotes(shown)];
  };
  const viewCard = wide(card(`The cloud and its ${overall.charts ? "atlas" : "manifold"}`,
    overall.fits - overall.too_small > curves.length ? "The worst and the best fits have views of their own." : "",
    scenes.length ? switcher("Show", viewNames(scenes), draw) : note("There are neither coordinates nor a model to draw.")));
  const isRinged = (rank) => scenes.some((scene) => scene.ranks.includes(rank));
  const columns = [
    { title: "Ring", key: "rank", show: ({ rank }) => (isRinged(rank) ? buttons.get(rank) : rank) },
    column("Error", "error"), column("Signed", "signed_error", signed), column("PCA's error", "pca_error"),
    textColumn("Source", "source"), column("Row", "row", String), textColumn("Id", "id"), CLASS_COLUMN,
    textColumn("Nearest class", "nearest_class"), column("Chart", "chart", String), textColumn("Split", "split"),
  ];
  return [viewCard, rows.length > 0 && wide(card("Worst-fitted points",
    "Outliers, or places that the fit misses. Press a number to find its ring in the view.",
    table(columns.map((entry) => ifAny(rows, entry)), rows, rows.length)))];
}

function sceneNotes(scene) {
  return note([
    scene.points.length && `It holds ${whole(scene.points.length / 3)} of ${whole(scene.total)} points.`,
    scene.outliers.length && "Numbered rings mark the worst-fitted points; a dashed one lies beyond the view.",
    scene.width > 3 && `Projected from ${whole(scene.width)} dimensions onto three that hold ${
      percent(scene.variance_shown)} of the variance.`,
    ...scene.notes,
  ].filter(Boolean).join(" "));
}

function baselineCard(overall) {
  const rows = [
    ["This atlas", overall.test_error], ["Local PCA", overall.local_pca_error], ["PCA", overall.pca_error],
  ].filter(([, error]) => known(error)).map(([name, error]) => ({ name, error }));
  const worst = overall.fits > 1 ? " in the worst class" : "";
  return card("Beside local PCA", "Mean held-out error. Local PCA has a plane in each of up to 1,024 k-means cells.",
    table([textColumn("Model", "name"), column("Error", "error"), barColumn("To scale", rows, [["error", BLUE]])], rows),
    known(overall.p95_error) && note(`Of the atlas's held-out points${worst}, 95% lie within ${
      number(overall.p95_error, 3)} and 99% within ${number(overall.p99_error, 3)}.`));
}

function chartTable({ charts, overall }) {
  if (!charts.length) return card("Charts", "This run kept no points (--points) to measure them by.");
  const cut = charts.length < overall.charts ? ` These are ${whole(charts.length)} of ${whole(overall.charts)}.` : "";
  const reused = overall.charts_reused ? ` ${whole(overall.charts_reused)} came from the run before.` : "";
  return card("Charts", `The largest mean error comes first.${cut}${reused}`, table([
    textColumn("Chart", "chart", String), overall.fits > 1 && CLASS_COLUMN, column("Points", "count", whole),
    column("Mean", "mean_error"), column("Held out", "test_error"), column("Largest", "max_error"),
  ], charts, 5));
}

function timesChart(scene) {
  const { low, step, steps } = scene.times;
  const [first, second] = steps.map((axis, k) => axis.map((at) => low[k] + at * step[k]));
  // A curve has one time, so its points are spread upwards by their error.
  const upward = second ?? scene.levels.map((level) => (level / 63) * scene.top_error);
  const size = first.length > 4000 ? 2 : 4;
  return [
    chart({ title: "time along flow 1", values: first },
      { title: second ? "time along flow 2" : "error, up to its 98th percentile", values: upward },
      (pen) => [
        scene.colours ? PALETTE.map((colour, index) =>
          pen.dots(first.map((at, i) => (scene.colours[i] === index ? at : null)), upward, colour, size, 0.8))
          : pen.dots(first, upward, BLUE, size, 0.6),
        pen.values(first, upward, (i) =>
          `time ${number(first[i], 3)}, ${second ? "" : "error "}${number(upward[i], 3)}`),
      ]),
    scene.colours && classLegend(scene),
  ];
}

function learningCurve(history) {
  const [step, train, validation] = ["step", "train", "validation"].map((name) =>
    history.map((row) => row[name]));
  const errors = [...train, ...validation];
  return [
    chart({ title: "step", values: step, integer: true },
      { title: "error", values: errors, log: errors.some((error) => error > 0) },
      (pen) => [
        pen.line(step, train, GREY), pen.line(step, validation, BLUE),
        [validation, train].map((values) => pen.values(step, values, (i) =>
          `step ${step[i]}: training ${number(train[i])}, validation ${number(validation[i])}`)),
      ]),
    legend([["training", GREY], ["validation", BLUE]]),
  ];
}

function errorTable({ classes, overall, standouts }) {
  const cut = classes.length < overall.classes
    ? ` These are the worst ${whole(classes.length)} of ${whole(overall.classes)}.` : "";
  return wide(card("Error by class", `Distances in ${overall.unit ?? "the input's units"}.${cut}`,
    legend([["this fit, held out", BLUE], ["PCA, held out", GREY]]), table([
      CLASS_COLUMN, column("Points", "count", whole),
      barColumn("Beside PCA", classes, [["test_error", BLUE], ["pca_error", GREY]]),
      column("Held out", "test_error"), overall.fits === 1 && verdictColumn(classes, standouts),
      column("PCA", "pca_error"), column("Mean", "mean_error"),
      column("Median", "median_error"), column("95th percentile", "p95_error"),
      column("Largest", "max_error"),
    ], classes)));
}

function fitTable({ fits, standouts }) {
  return wide(card("Fits", "Relative error is the held-out error over the radius of the class.", table([
    CLASS_COLUMN, textColumn("Status", "status"), column("Points", "points", whole),
    column("Dimension", "dim", whole), ifAny(fits, column("Charts", "charts", whole)),
    column("Relative error", "relative_error", percent), verdictColumn(fits, standouts),
    column("Training", "train_error"), column("Held out", "test_error"),
    ifAny(fits, column("Local PCA", "local_pca_error")), column("PCA", "pca_error"),
    column("Integration", "flow_error"),
  ], fits)));
}
