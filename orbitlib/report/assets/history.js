// The cards about a job's runs: what changed last, each class's mean, rejects and settings.

const CAUSES = {
  same: "The same images changed",
  new: "New images differ from the rest",
  error: "Held-out error changed",
};

function changeCards({ changes, measure, noun }) {
  if (!changes) return null;
  const { classes, files, counts, rejects } = changes, sum = (tally) => Object.values(tally ?? {}).reduce((a, b) => a + b, 0);
  const cut = (shown, total) => (shown < total ? ` These are ${whole(shown)} of ${whole(total)}.` : "");
  const state = (row) => (row.state === "changed" && !row.shifted ? "changed"
    : html("span", { class: "flag" }, row.state === "changed" ? "shifted" : row.state));
  const counted = noun === "image" ? "Images" : "Points";
  const was = (key, old, format) => (row) => (row[old] === row[key] ? "" : `${format(row[old])} → `) + format(row[key]);
  return [
    classes.length > 0 && wide(card("Classes that changed",
      `Since the run before. Means are of ${measure}.${cut(classes.length, sum(changes.states))}`, table([
        CLASS_COLUMN, { title: "State", key: "state", text: true, show: state },
        column(`${counted} before`, "count_before", whole), column(`${counted} after`, "count_after", whole),
        column("Mean before", "mean_before"), column("Mean after", "mean_after"),
      ], classes))),
    files.length > 0 && wide(card("Files that changed",
      `${Object.entries(counts).map(([change, count]) => `${whole(count)} ${change}`).join(", ")}.${
        cut(files.length, sum(counts))}`,
      table([
        { title: "File", key: "path", text: true, show: was("path", "old_path", String) },
        textColumn("Change", "change"),
        noun === "image" && { title: "Class", key: "label", text: true, show: was("label", "old_label", className) },
      ], files),
      files.length < sum(counts) && [note("This lists them all:"), command(changes.query)])),
    rejects.new > 0 && wide(card("New rejects",
      `Inputs that this run left out, and the run before did not.${cut(rejects.listed.length, rejects.new)}`,
      table([textColumn("File", "source"), ifAny(rejects.listed, column("Row", "row", whole)),
        textColumn("Reason", "reason")], rejects.listed),
      rejects.listed.length < rejects.new && [note("This lists them all:"), command(changes.rejects_query)])),
  ];
}

function historyCards({ history, settings }) {
  const shifts = [...history.runs].reverse().flatMap((run) =>
    run.shifts.map((shift) => ({ ...shift, finished: run.finished })));
  return [
    history.curves && classCurvesCard(history),
    shifts.length > 0 && shiftTable(shifts, history),
    history.runs.length > 1 && runTable(history),
    history.rejects.length > 0 && rejectCard(history.rejects),
    html("details", { class: "card wide" }, html("summary", {}, "Settings"),
      table([textColumn("Setting", 0), textColumn("Value", 1)], Object.entries(settings), 100)),
  ];
}

function classCurvesCard({ runs, curves, measure }) {
  const lines = classLines(curves), byLabel = new Map(lines.map((line) => [line.label, line]));
  curves.steps.forEach((run, step) => runs[run].shifts.forEach((shift) =>
    byLabel.get(shift.label)?.flags.push({ step, text: CAUSES[shift.cause] })));
  const oneDay = runs[0].finished.slice(0, 10) === runs.at(-1).finished.slice(0, 10);
  const axis = { title: "run (UTC)", values: curves.steps, integer: true, room: 110,
    format: (run) => (oneDay ? runs[run]?.finished.slice(11) : runs[run]?.finished.slice(5, 10)),
    name: (step) => runs[curves.steps[step]].finished };
  const picked = lines.filter((line) => line.flags.length || curves.gone.includes(line.label));
  const thin = curves.steps.length < runs.length
    ? ` It reads ${whole(curves.steps.length)} of ${whole(runs.length)} runs.` : "";
  return wide(card("Classes across runs",
    `A ring marks a shift that is beyond chance.${thin}${measure === "error" ? "" : ` ${RELATIVE_GROWTH}`}`,
    classChart(curves, lines, axis, { title: `mean ${measure}`, picked, pickedName: "shifted or gone" })));
}

function shiftTable(shifts, { measure, noun }) {
  const [unit, counted] = noun === "image" ? [measure, "Images"] : ["held-out error", "Points"];
  return wide(card("Shifts", `Differences in ${unit}, at a false discovery rate of 5%.`, table([
    CLASS_COLUMN, textColumn("Run", "finished"), textColumn("Cause", "cause", (cause) => CAUSES[cause]),
    column(counted, "count", whole), column("Difference", "difference", signed), intervalText(),
    column("Adjusted p", "adjusted_p", (p) => number(p, 2)),
  ], shifts)));
}

function runTable({ runs, total, measure }) {
  const verdict = (run) => (run.shifted ? html("span", { class: "flag" }, whole(run.shifted))
    : run.tested ? "0" : run === runs[0] ? "–" : "not tested");
  const changes = (settings) => Object.entries(settings).map(([name, values]) =>
    `${name}: ${values.map((v) => (name.endsWith("sha256") ? v.slice(0, 8) : v)).join(" → ")}`);
  const cut = runs.length < total ? `The last ${whole(runs.length)} of ${whole(total)}.` : "";
  return wide(card("Runs", cut, table([
    textColumn("Finished", "finished"), column("Seconds", "seconds", (s) => number(s, 3)),
    column("Rows", "rows", whole), column("Reused", "reused", whole),
    column("Rejected", "rejected", whole),
    measure && { title: "Classes shifted", key: "shifted", show: verdict },
    { title: "Changed", key: "run_id", text: true, show: (run) => changes(run.settings).join("\n") },
  ], [...runs].reverse(), 7)));
}

function rejectCard(rejects) {
  const example = (kind, { source, row, reason }) =>
    html("li", {}, `${source}${row == null ? "" : `, row ${row}`}${(reason ?? "").slice(kind.length)}`);
  const cut = rejects.length < rejects[0].kinds
    ? ` These are the commonest ${whole(rejects.length)} of ${whole(rejects[0].kinds)} reasons.` : "";
  return wide(card("Rejects", `Inputs that the latest run left out.${cut}`,
    rejects.map(({ kind, count, examples, query }) => html("div", { class: "reject" },
      html("h4", {}, `${kind} · ${whole(count)}`),
      html("ul", {}, examples.map((entry) => example(kind, entry))),
      count > examples.length
        && [note(`And ${whole(count - examples.length)} more. This lists them all:`), command(query)]))));
}
