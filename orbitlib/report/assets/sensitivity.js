// The cards of a Lyapunov run.

function sensitivityCards(data) {
  const { overall, histograms } = data;
  const head = figures([
    ["Images", whole(overall.count)],
    ["Classes", whole(overall.classes)],
    ["Mean exponent", number(overall.mean)],
    ["Random direction", number(overall.perturbation_mean)],
    ["Exponent above 0", percent(overall.positive)],
    ["Depth", whole(overall.depth)],
    ["Not finite or converged", whole(overall.excluded)],
  ]);
  if (!overall.count) return [head];
  const gallery = (images, title = (image) => className(image.label)) =>
    html("div", { class: "gallery" }, images.map((image) => picture(image, title(image), data)));
  const absent = Object.keys(data.thumbnails).length ? ""
    : " The images are no longer where the run read them.";
  return [
    head,
    card("Most sensitive images", `The largest exponents.${absent}`, gallery(data.most)),
    card("Least sensitive images", `The smallest exponents.${absent}`, gallery(data.least)),
    card("Leading direction", "Growth of the perturbation that grows most. The dashes mark the mean.",
      histogram(histograms.exponent, overall.mean, BLUE)),
    card("Random direction", "Growth of a random perturbation, on a scale of its own.",
      histograms.perturbation ? histogram(histograms.perturbation, overall.perturbation_mean, GREY)
        : note("No image has a finite value.")),
    classTable(data), classPlane(data), varianceCard(data), growthCard(data), marginCard(data),
    data.variable.length > 0 && wide(card("Most variable classes",
      "The least and the most sensitive images of each.",
      html("div", { class: "halves" }, data.variable.map((group) => html("div", {},
        html("h4", {}, `${className(group.label)} · variance ${number(group.variance, 3)}`),
        gallery(group.images, (image) => image.path.split("/").pop())))))),
  ];
}

function picture(image, title, { thumbnails }) {
  const tip = `${image.path}\nexponent ${number(image.exponent)}\nmargin ${number(image.margin, 3)}`;
  return html("figure", {},
    Object.hasOwn(thumbnails, image.path)
      ? html("img", { src: thumbnails[image.path], alt: image.path, tip })
      : html("div", { class: "absent", tip }, image.path),
    html("figcaption", {}, html("strong", {}, title),
      html("span", { class: "muted" }, number(image.exponent))));
}

function classTable({ classes, overall }) {
  const cut = classes.length < overall.classes
    ? ` These are the ${whole(classes.length)} at either end of ${whole(overall.classes)}.` : "";
  return wide(card("Classes", `Exponents per layer. Click a heading to sort.${cut}`, table([
    CLASS_COLUMN, column("Images", "count", whole), column("Excluded", "excluded", whole),
    column("Mean", "mean"), intervalColumn("Against the overall mean", classes, "mean", overall.mean),
    INTERVAL_COLUMN, column("Variance", "variance"), column("Largest", "max"),
    column("Random direction", "perturbation_mean"),
  ], classes)));
}

function classPlane({ classes, overall }) {
  const title = "Classes by mean and variance";
  const rows = classes.filter((row) => known(row.mean) && known(row.variance));
  if (!rows.length) return card(title, "No class has two images.");
  const widest = rows.reduce((a, b) => (b.variance > a.variance ? b : a));
  return card(title, "The dashes mark the mean and the variance of all images.", chart(
    { title: "mean exponent", values: [overall.mean, ...rows.map((row) => row.mean)] },
    { title: "variance", values: [0, overall.variance, ...rows.map((row) => row.variance)] },
    (pen) => [
      pen.upright(overall.mean, GREY), pen.across(overall.variance, GREY),
      rows.map((row) => pen.dot(row.mean, row.variance, BLUE, {
        opacity: 0.65, r: rows.length > 300 ? 2.5 : 4,
        tip: `${className(row.label)}\nmean ${number(row.mean)}\nvariance ${number(row.variance)}`,
      })),
      [...new Set([rows[0], rows.at(-1), widest])].map((row) =>
        pen.name(row.mean, row.variance, className(row.label))),
    ]));
}

function varianceCard({ variance, classes }) {
  const title = "Within-class against overall variance";
  if (!variance) return card(title, "This needs two classes, and two different images in one.");
  const values = classes.map((row) => row.variance).filter(known).sort((a, b) => a - b);
  return card(title, `Class explains ${percent(variance.explained)} of the variance (F-test, p = ${
    number(variance.p_value, 2)}).`,
  chart({ title: "classes, in order of variance", values: [0, values.length], integer: true },
    { title: "variance", values: [0, variance.overall, variance.within, ...values] },
    (pen) => [
      values.map((value, i) => pen.box(i + 0.06, i + 0.94, 0, value, GREY, { opacity: 0.6 })),
      pen.across(variance.within, BLUE), pen.across(variance.overall, ORANGE),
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
    ]),
  legend([["median, and 5% to 95%", BLUE], ["most sensitive image", ORANGE], ["least", GREY]]));
}

function marginCard({ margin }) {
  const title = "Exponent against margin";
  if (!margin) return card(title, "This needs logits, and four images that differ.");
  const { sample, trend } = margin;
  return card(title, `Spearman's ρ = ${margin.rho.toFixed(2)} (${margin.ci_low.toFixed(2)} to ${
    margin.ci_high.toFixed(2)}). A small margin means that another class is near.`,
  chart({ title: "largest logit less the second", values: sample.margin },
    { title: "exponent", values: sample.exponent },
    (pen) => [pen.dots(sample.margin, sample.exponent, BLUE, sample.margin.length > 800 ? 3 : 5, 0.5),
      pen.line(trend.margin, trend.exponent, ORANGE)]),
  legend([[`${whole(sample.margin.length)} of ${whole(margin.count)} images`, BLUE],
    ["running median", ORANGE]]));
}
