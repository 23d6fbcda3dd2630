// Each class's mean along runs or checkpoints.

function classLines({ labels, changes, unit, gone }) {
  const isGone = new Set(gone);
  return labels.map((label, row) => {
    let total = 0;
    const values = changes[row].map((change) => (change == null ? null : (total += change) * unit));
    return { label, values, name: className(label) + (isGone.has(label) ? " (gone)" : ""), flags: [] };
  });
}

// `axis.values` place the steps, and `axis.name` labels one. A line's `flags` are {step, text}.
function classChart(curves, lines, axis, { title, format = number, picked = [], pickedName = "none" }) {
  const byName = [...lines].sort((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const behind = lines.filter((_, row) => row % Math.ceil(lines.length / 150) === 0), xs = axis.values;
  const draw = (index) => {
    const front = index ? [byName[index - 1]] : picked.slice(0, 40);
    const all = { name: "all classes", values: curves.overall, flags: [] };
    const drawn = [...new Set([all, ...front, ...behind])];
    const say = ({ name, values, flags }) => (i) => [`${name}, ${axis.name(i)}: ${format(values[i])}`,
      ...flags.filter(({ step }) => step === i).map(({ text }) => text)].join(". ");
    return chart(axis, { title, values: drawn.flatMap((line) => line.values) }, (pen) => [
      behind.map((line) => pen.line(xs, line.values, GREY, { "stroke-width": 1, opacity: 0.5 })),
      pen.line(xs, all.values, BLUE, { "stroke-width": 3 }),
      front.map((line) => [
        pen.line(xs, line.values, ORANGE, { "stroke-width": 1.6 }),
        xs.length < 40 && pen.dots(xs, line.values, ORANGE, 5),
        line.flags.filter(({ step }) => known(line.values[step])).map(({ step }) =>
          pen.dot(xs[step], line.values[step], "none", { class: "shift", r: 6, stroke: ORANGE, "stroke-width": 2 })),
      ]),
      drawn.map((line) => pen.values(xs, line.values, say(line))),
    ]);
  };
  return [
    switcher("Highlight", [pickedName, ...byName.map((line) => line.name)], draw),
    legend([["all classes", BLUE], ["one class", GREY], ["highlighted", ORANGE]]),
    lines.length < curves.classes && note(`It holds ${whole(lines.length)} of ${whole(curves.classes)} classes.`),
  ];
}
