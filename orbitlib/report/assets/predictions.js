// The cards about a classifier's answers, and about its training.

function trainingCards(training) {
  if (!training) return null;
  const { checkpoints, steps, curves } = training;
  const isNumbered = steps.every(known) && new Set(steps).size === steps.length;
  const axis = { title: isNumbered ? "step" : "checkpoint, in order", integer: true,
    values: isNumbered ? steps : steps.map((_, index) => index + 1), name: (i) => checkpoints[i] };
  const cards = [
    ["growth", "Relative growth", "mean relative_log_growth", number],
    ["accuracy", "Accuracy", "accuracy", percent],
    ["boundary", "Boundary distance", "median boundary_distance", number],
  ].filter(([key]) => curves[key]).map(([key, name, title, format]) => card(`${name} over training`, "",
    classChart(curves[key], classLines(curves[key]), axis, { title, format }),
    key === "growth" && note(RELATIVE_GROWTH)));
  return html("div", { class: "wide row" }, cards);
}

function fragileCard(data) {
  const describe = (image) => number(image.boundary_distance, 3)
    + (image.correct === false ? `, taken for ${image.predicted_label ?? "another class"}` : "");
  return data.fragile.length > 0 && wide(card("Most fragile images",
    "The smallest boundary_distance: to first order, how far the pixels, from 0 to 1, must move to change the answer.",
    gallery(data.fragile, data, describe)));
}

function doubtedCard(data) {
  const describe = (image) =>
    `${number(image.label_probability, 2)}; ${className(image.predicted_label)} ${number(image.confidence, 2)}`;
  return data.doubted.length > 0 && wide(card("Likely wrong labels",
    "The mistakes in which the model finds the label least probable, with that probability and its own choice's. "
    + "Look before you relabel: the model may be the one that is wrong.",
    gallery(data.doubted, data, describe)));
}

function accuracyCard({ accuracy }) {
  if (!accuracy) return null;
  const { classes, judged, below } = accuracy;
  const cut = classes.length < judged ? ` These are ${whole(classes.length)} of ${whole(judged)}.` : "";
  return wide(card("Accuracy by class", `The least accurate come first.${cut}`, table([
    CLASS_COLUMN, column("Images", "count", whole), column("Right", "right", whole),
    column("Accuracy", "accuracy", percent),
    intervalColumn("Against all images", classes, "accuracy", accuracy.accuracy), intervalText(percent),
    verdictColumn(classes, { below }),
    { title: "Most often taken for", key: "mistake", text: true,
      show: (row) => (row.mistake == null ? "–" : `${row.mistake} (${whole(row.mistaken)})`) },
  ], classes)));
}

function linkCard({ boundary, margin }) {
  const link = boundary ?? margin, name = boundary ? "boundary distance" : "margin";
  const title = `Exponent against ${name}`;
  if (!link) return card(title, "This needs logits, and four images that differ.");
  const { sample, trend } = link;
  const rho = (of) => `${of.rho.toFixed(2)} (${of.ci_low.toFixed(2)} to ${of.ci_high.toFixed(2)})`;
  const caveat = boundary && margin
    ? `A steeper gradient alone shortens the distance; against the logit margin, ρ = ${rho(margin)}.`
    : "A small value means that another class is near.";
  return card(title, `Spearman's ρ = ${rho(link)}. ${caveat}`,
    chart({ title: boundary ? "boundary_distance" : "largest logit less the second", values: sample.x },
      { title: "exponent", values: sample.exponent },
      (pen) => [
        pen.dots(sample.x, sample.exponent, BLUE, sample.x.length > 800 ? 3 : 5, 0.5),
        pen.line(trend.x, trend.exponent, ORANGE),
        pen.values(sample.x, sample.exponent, (i) =>
          `${sample.path[i]}: ${name} ${number(sample.x[i], 3)}, exponent ${number(sample.exponent[i])}`),
      ]),
    legend([[`${whole(sample.x.length)} of ${whole(link.count)} images`, BLUE], ["running median", ORANGE]]));
}
