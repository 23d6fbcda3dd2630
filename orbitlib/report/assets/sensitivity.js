// The cards of a Lyapunov run.

const RELATIVE_GROWTH = "relative_log_growth discounts the size of the hidden state, so it compares runs and models. "
  + "Sensitivity, which is the exponent, may rank the classes differently.";

function sensitivityCards(data) {
  const { overall, histograms } = data;
  const predictions = [trainingCards(data.training), doubtedCard(data), fragileCard(data), accuracyCard(data)];
  if (data.skipped) {
    return [figures([["Images", whole(overall.excluded)], ["Classes", whole(overall.classes)],
      data.accuracy && ["Accuracy", percent(data.accuracy.accuracy)], ["Exponents", "skipped"]]), predictions];
  }
  const head = figures([
    ["Images", whole(overall.count)],
    ["Classes", whole(overall.classes)],
    data.accuracy && ["Accuracy", percent(data.accuracy.accuracy)],
    ["Mean exponent", number(overall.mean)],
    ["Random direction", number(overall.perturbation_mean)],
    ["Relative log growth", number(overall.growth)],
    ["Exponent above 0", percent(overall.positive)],
    ["Depth", whole(overall.depth)],
    ["Not finite or converged", whole(overall.excluded)],
  ]);
  if (!overall.count) return [head, predictions];
  const absent = Object.keys(data.thumbnails).length ? ""
    : " The images are no longer where the run read them.";
  const exponents = (images) => gallery(images, data, (image) => number(image.exponent));
  return [
    head, predictions,
    card("Most sensitive images", `Sensitivity is the exponent: the growth of the worst perturbation, per layer.${absent}`, exponents(data.most)),
    card("Least sensitive images", `The smallest exponents.${absent}`, exponents(data.least)),
    card("Leading direction", "Growth of the perturbation that grows most. The dashes mark the mean.",
      histogram(histograms.exponent, overall.mean, BLUE)),
    card("Random direction", "Growth of a random perturbation, on a scale of its own.",
      histograms.perturbation ? histogram(histograms.perturbation, overall.perturbation_mean, GREY)
        : note("No image has a finite value.")),
    classTable(data), classPlane(data), varianceCard(data), growthCard(data), linkCard(data),
    data.variable.length > 0 && wide(card("Most variable classes",
      "The least and the most sensitive images of each. These variances are ranked, and not tested.",
      html("div", { class: "halves" }, data.variable.map((group) => html("div", {},
        html("h4", {}, `${className(group.label)} · variance ${number(group.variance, 3)}`),
        exponents(group.images)))))),
  ];
}

function gallery(images, { thumbnails }, describe) {
  return html("div", { class: "gallery" }, images.map((image) => html("figure", {},
    Object.hasOwn(thumbnails, image.path)
      ? html("img", { src: thumbnails[image.path], alt: "" })
      : html("div", { class: "absent" }, "no picture"),
    html("figcaption", {}, html("strong", {}, className(image.label)),
      html("span", {}, describe(image)), html("span", { class: "muted path" }, image.path)))));
}

// A table column that says which classes a test found `above` or `below` the rest.
function verdictColumn(rows, { above = [], below = [] }) {
  const verdicts = new Map([...above.map((row) => [row.label, "higher"]),
    ...below.map((row) => [row.label, "lower"])]);
  for (const row of rows) row.verdict = verdicts.get(row.label);
  return verdicts.size > 0 && { title: "Beyond chance", key: "verdict", text: true,
    show: ({ verdict }) => (verdict ? html("span", { class: "flag" }, verdict) : "–") };
}

function classTable({ classes, overall, standouts }) {
  const cut = classes.length < overall.classes
    ? ` These are the ${whole(classes.length)} at either end of ${whole(overall.classes)}.` : "";
  return wide(card("Classes",
    `Exponents per layer, which rank this model's images. Compare models on relative log growth.${cut}`,
    table([
      CLASS_COLUMN, column("Images", "count", whole), column("Excluded", "excluded", whole),
      column("Mean", "mean"), intervalColumn("Against the overall mean", classes, "mean", overall.mean),
      intervalText(), verdictColumn(classes, standouts), column("Variance", "variance"),
      column("Largest", "max"), column("Random direction", "perturbation_mean"),
      column("Relative log growth", "growth"),
      ifAny(classes, column("Median boundary distance", "median_boundary_distance")),
    ], classes)));
}

function classPlane({ classes, overall, standouts }) {
  const title = "Classes by mean and variance";
  const rows = classes.filter((row) => known(row.mean) && known(row.variance));
  if (!rows.length) return card(title, "No class has two images.");
  const named = [standouts.above[0], standouts.below[0]].filter(Boolean).map((row) => row.label);
  const [means, variances] = ["mean", "variance"].map((key) => rows.map((row) => row[key]));
  return card(title, "The dashes mark the mean and the variance of all images.", chart(
    { title: "mean exponent", values: [overall.mean, ...means] },
    { title: "variance", values: [0, overall.variance, ...variances] },
    (pen) => [
      pen.upright(overall.mean, GREY), pen.across(overall.variance, GREY),
      pen.dots(means, variances, BLUE, rows.length > 300 ? 5 : 8, 0.65),
      pen.values(means, variances, (i) =>
        `${className(rows[i].label)}: mean ${number(means[i])}, variance ${number(variances[i])}`),
      rows.filter((row) => named.includes(row.label)).map((row) =>
        pen.name(row.mean, row.variance, className(row.label))),
    ]));
}

function varianceCard({ variance, classes }) {
  const title = "Within-class against overall variance";
  if (!variance) return card(title, "This needs two classes, and two different images in one.");
  const rows = classes.filter((row) => known(row.variance)).sort((a, b) => a.variance - b.variance);
  const values = rows.map((row) => row.variance);
  return card(title, `Class explains ${percent(variance.explained)} of the variance (F-test, p = ${
    number(variance.p_value, 2)}).`,
  chart({ title: "classes, in order of variance", values: [0, values.length], integer: true },
    { title: "variance", values: [0, variance.overall, variance.within, ...values] },
    (pen) => [
      values.map((value, i) => pen.box(i + 0.06, i + 0.94, 0, value, GREY, { opacity: 0.6 })),
      pen.across(variance.within, BLUE), pen.across(variance.overall, ORANGE),
      pen.values(values.map((_, i) => i + 0.5), values, (i) =>
        `${className(rows[i].label)}: variance ${number(values[i])}`, true),
    ], { height: 262 }),
  legend([[`within classes ${number(variance.within)}`, BLUE],
    [`overall ${number(variance.overall)}`, ORANGE]]));
}

function growthCard({ growth }) {
  const title = "Growth along depth";
  if (!growth.block.length) return card(title, "This run recorded none.");
  const [block, low, median, high, most, least] = ["block", "low", "median", "high", "most", "least"]
    .map((name) => [0, ...growth[name]]);
  const back = (values) => [...values].reverse();
  return card(title, "The length of the leading perturbation after each block.", chart(
    { title: "block (0 is the input)", values: block, integer: true },
    { title: "ln growth", values: [...low, ...high, ...most, ...least] },
    (pen) => [
      pen.line([...block, ...back(block)], [...low, ...back(high)], "none", { fill: BLUE, opacity: 0.15 }),
      pen.line(block, least, GREY), pen.line(block, most, ORANGE), pen.line(block, median, BLUE),
      pen.values(block, median, (i) => `block ${block[i]}: median ${number(median[i])}, ${
        number(low[i])} to ${number(high[i])}`),
      [["most", most], ["least", least]].map(([name, values]) => pen.values(block, values, (i) =>
        `block ${block[i]}: ${number(values[i])} for the ${name} sensitive image`)),
    ]),
  legend([["median, and 5% to 95%", BLUE], ["most sensitive image", ORANGE], ["least", GREY]]));
}
