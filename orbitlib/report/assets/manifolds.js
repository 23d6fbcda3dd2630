// The cards of a fit run.

function manifoldCards(data) {
  const { overall } = data;
  const scenes = data.scenes.filter((scene) => scene.points.length || scene.edges.length);
  const timed = scenes.filter((scene) => scene.times);
  const curves = data.curves.filter((curve) => curve.history.length);
  const names = (entries) => entries.map((e) => (e.whole ? "all classes" : className(e.label)));
  const chosen = overall.fits - overall.too_small > data.curves.length
    ? "The worst and the best fits have views of their own." : "";
  return [
    figures([
      ["Points", whole(overall.points)],
      ["Dimension", `${whole(overall.dim)} of ${whole(overall.columns ?? scenes[0]?.width)}`],
      ["Relative error", percent(overall.relative_error)],
      ["Held-out error", number(overall.test_error, 3)],
      ["PCA's error", number(overall.pca_error, 3)],
      ["Training error", number(overall.train_error, 3)],
      ["Integration error", number(overall.flow_error, 2)],
    ]),
    wide(card("The cloud and its manifold", chosen, scenes.length
      ? switcher("Show", names(scenes), (i) => [cloudView(scenes[i]), sceneNotes(scenes[i])])
      : note("There are neither coordinates nor a model to draw."))),
    card("Times", "Where the encoder puts each point along the first flows.", timed.length
      ? switcher("Class", names(timed), (i) => timesChart(timed[i])) : note("This run kept none.")),
    card("Learning curve", "Mean distance to the manifold during the fit.", curves.length
      ? switcher("Class", names(curves), (i) => learningCurve(curves[i].history))
      : note("This run trained nothing.")),
    data.classes.length > 0 && errorTable(data),
    overall.fits > 1 && fitTable(data),
    data.worst.length > 0 && worstTable(data.worst),
  ];
}

function sceneNotes(scene) {
  return note([
    scene.points.length && `${whole(scene.points.length / 3)} of ${whole(scene.total)} points.`,
    scene.width > 3 && `Projected from ${whole(scene.width)} dimensions onto three that hold ${
      percent(scene.variance_shown)} of the variance.`,
    ...scene.notes,
  ].filter(Boolean).join(" "));
}

function timesChart(scene) {
  const { low, step, steps } = scene.times;
  const [first, second] = steps.map((axis, k) => axis.map((at) => low[k] + at * step[k]));
  // A curve has one time, so its points are spread upwards by their error.
  const upward = second ?? scene.levels.map((level) => (level / 63) * scene.top_error);
  const size = first.length > 4000 ? 2 : 4;
  return [
    chart({ title: "time along flow 1", values: first },
      { title: second ? "time along flow 2" : "error (capped at its 98th percentile)", values: upward },
      (pen) => (scene.colours ? PALETTE.map((colour, index) =>
        pen.dots(first.map((at, i) => (scene.colours[i] === index ? at : null)), upward, colour, size, 0.8))
        : pen.dots(first, upward, BLUE, size, 0.6))),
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
      (pen) => [pen.line(step, train, GREY), pen.line(step, validation, BLUE)]),
    legend([["training", GREY], ["validation", BLUE]]),
  ];
}

function errorTable({ classes, overall }) {
  const cut = classes.length < overall.classes
    ? ` These are the worst ${whole(classes.length)} of ${whole(overall.classes)}.` : "";
  return wide(card("Error by class", `Distances in the input's units.${cut}`,
    legend([["this fit, held out", BLUE], ["PCA, held out", GREY]]), table([
      CLASS_COLUMN, column("Points", "count", whole),
      barColumn("Beside PCA", classes, [["test_error", BLUE], ["pca_error", GREY]]),
      column("Held out", "test_error"), column("PCA", "pca_error"), column("Mean", "mean_error"),
      column("Median", "median_error"), column("95th percentile", "p95_error"),
      column("Largest", "max_error"),
    ], classes)));
}

function fitTable({ fits }) {
  return wide(card("Fits", "Relative error is the held-out error over the radius of the class.", table([
    CLASS_COLUMN, textColumn("Status", "status"), column("Points", "points", whole),
    column("Dimension", "dim", whole), column("Relative error", "relative_error", percent),
    column("Training", "train_error"), column("Held out", "test_error"), column("PCA", "pca_error"),
    column("Integration", "flow_error"),
  ], fits)));
}

function worstTable(worst) {
  const columns = [
    textColumn("Source", "source"), column("Row", "row", String), textColumn("Id", "id"), CLASS_COLUMN,
    textColumn("Nearest class", "nearest_class"), textColumn("Split", "split"),
    column("Error", "error"), column("PCA's error", "pca_error"),
  ].filter(({ key }) => worst.some((row) => row[key] != null));
  return wide(card("Worst-fitted points", "Outliers, or places that the manifold misses.",
    table(columns, worst, worst.length)));
}
