// The cards that every job ends with: its course over runs, its rejects and its settings.

const CAUSES = {
  same: "The same images changed",
  new: "New images differ from the rest",
  error: "Held-out error changed",
};

function historyCards({ history, kind, settings }) {
  const shifts = [...history.runs].reverse().flatMap((run) =>
    run.shifts.map((shift) => ({ ...shift, finished: run.finished })));
  return [
    history.courses && courseCard(history, kind === "fit" ? "mean error" : "mean exponent"),
    shifts.length > 0 && shiftTable(shifts, kind),
    history.runs.length > 1 && runTable(history, kind),
    history.rejects.length > 0 && rejectTable(history.rejects),
    html("details", { class: "card wide" }, html("summary", {}, "Settings"),
      table([textColumn("Setting", 0), textColumn("Value", 1)], Object.entries(settings), 100)),
  ];
}

function courseCard({ runs, courses }, quantity) {
  const steps = runs.map((_, index) => index);
  const lines = courses.labels.map((label, row) => {
    let total = 0;
    const values = courses.changes[row].map((change) =>
      (change == null ? null : (total += change) * courses.unit));
    return { label, values, flags: [] };
  });
  const byLabel = new Map(lines.map((line) => [line.label, line]));
  runs.forEach((run, step) => run.shifts.forEach((shift) =>
    byLabel.get(shift.label)?.flags.push({ step, shift })));
  const oneDay = runs[0].finished.slice(0, 10) === runs.at(-1).finished.slice(0, 10);
  const format = (step) => (oneDay ? runs[step]?.finished.slice(11) : runs[step]?.finished.slice(5, 10));
  const flagged = lines.filter((line) => line.flags.length);
  const alphabetical = [...lines].sort((a, b) => className(a.label).localeCompare(className(b.label)));

  const draw = (index) => {
    const picked = index ? [alphabetical[index - 1]] : flagged.slice(0, 40);
    const behind = lines.filter((_, row) => row % Math.ceil(lines.length / 150) === 0);
    const values = [...behind, ...picked].flatMap((line) => line.values).concat(courses.overall);
    return chart({ title: "run (UTC)", values: steps, integer: true, format, room: 110 },
      { title: quantity, values },
      (pen) => [
        behind.map((line) => pen.line(steps, line.values, GREY,
          { "stroke-width": 1, opacity: 0.4, tip: className(line.label) })),
        pen.line(steps, courses.overall, BLUE, { "stroke-width": 3 }),
        picked.map((line) => [
          pen.line(steps, line.values, ORANGE, { "stroke-width": 1.6, tip: className(line.label) }),
          ...line.flags.filter(({ step }) => known(line.values[step])).map(({ step, shift }) =>
            pen.dot(step, line.values[step], ORANGE, { class: "shift", r: 5,
              tip: `${className(line.label)}\n${CAUSES[shift.cause]}\n${runs[step].finished}` })),
        ]),
      ], { width: 1150, height: 320 });
  };
  const cut = lines.length < courses.classes
    ? ` It holds ${whole(lines.length)} of ${whole(courses.classes)} classes.` : "";
  return wide(card("Classes across runs", `A dot marks a shift that is beyond chance.${cut}`,
    switcher("Highlight", ["shifted classes", ...alphabetical.map((line) => className(line.label))], draw),
    legend([["all classes together", BLUE], ["one class", GREY], ["highlighted", ORANGE]])));
}

function shiftTable(shifts, kind) {
  const [unit, counted] = kind === "fit" ? ["held-out error", "Points"] : ["relative log growth", "Images"];
  return wide(card("Shifts", `Differences in ${unit}, at a false discovery rate of 5%.`, table([
    CLASS_COLUMN, textColumn("Run", "finished"), textColumn("Cause", "cause", (cause) => CAUSES[cause]),
    column(counted, "count", whole), column("Difference", "difference", signed), INTERVAL_COLUMN,
    column("Adjusted p", "adjusted_p", (p) => number(p, 2)),
  ], shifts)));
}

function runTable({ runs, total }, kind) {
  const verdict = (run) => (run.shifted ? html("span", { class: "flag" }, whole(run.shifted))
    : run.tested ? "0" : run === runs[0] ? "–" : "not tested");
  const changes = (settings) => Object.entries(settings).map(([name, values]) =>
    `${name}: ${values.map((v) => (name.endsWith("sha256") ? v.slice(0, 8) : v)).join(" → ")}`);
  const cut = runs.length < total ? `The last ${whole(runs.length)} of ${whole(total)}.` : "";
  return wide(card("Runs", cut, table([
    textColumn("Finished", "finished"), column("Seconds", "seconds", (s) => number(s, 3)),
    column("Rows", "rows", whole), column("Reused", "reused", whole),
    column("Rejected", "rejected", whole),
    kind !== "ensemble" && { title: "Classes shifted", key: "shifted", show: verdict },
    { title: "Changed", key: "run_id", text: true, show: (run) => changes(run.settings).join("\n") },
  ].filter(Boolean), [...runs].reverse(), 7)));
}

function rejectTable(rejects) {
  const example = (kind, { source, row, reason }) =>
    `${source}${row == null ? "" : `, row ${row}`}${(reason ?? "").slice(kind.length)}`;
  return wide(card("Rejects", "Inputs that the latest run left out.", table([
    textColumn("Reason", "kind"), column("Count", "count", whole),
    barColumn("Share", rejects, [["count", ORANGE]], 120),
    { title: "Examples", key: "kind", text: true,
      show: (row) => row.examples.map((entry) => example(row.kind, entry)).join("\n") },
  ], rejects)));
}
