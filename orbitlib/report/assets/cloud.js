// The 3-D view and its controls.

function classLegend(scene) {
  const entries = scene.legend.map((label, index) => [className(label), PALETTE[index]]);
  const other = PALETTE.length - 1;
  return legend(scene.colours.includes(other) ? [...entries, ["others", PALETTE[other]]] : entries);
}

// `onchoose` is called for a tap on the ring of one of the worst points, and `choose` marks one.
function cloudView(scene, onchoose) {
  const side = scene.width < 3 ? { yaw: 0, pitch: Math.PI / 2 }
    : broadestSide(scene.points.length ? scene.points : scene.vertices);
  const hasSurface = scene.triangles.length > 0, hasPoints = scene.points.length > 0;
  const colourings = [(hasSurface || scene.charts) && "chart", hasPoints && "error", scene.colours && "class"]
    .filter(Boolean);
  // A sheet seen aslant is low and wide, and can be shown larger than a ball.
  const seen = turned(hasPoints ? scene.points : scene.vertices, side).filter((_, i) => i % 3 === 1);
  const tall = extent(seen.map(Math.abs))[1] / SCENE_RADIUS;
  const start = { ...side, zoom: 1, fill: 0.48 / Math.max(0.5, Math.min(1, tall)), chosen: undefined };
  const view = { ...start, points: !hasSurface, manifold: true, colour: colourings[0] };
  const canvas = html("canvas", { class: "cloud", tabindex: 0,
    "aria-label": "The cloud and its fit. The arrow keys turn it, + and − zoom, and 0 resets it." });
  const key = html("div"), readout = html("p", { class: "readout chosen", "aria-live": "polite" });
  let waiting = false, rings = [], last = null, dragged = 0;
  const paint = () => { waiting = false; rings = paintScene(canvas, scene, view); };
  const update = (changes) => {
    Object.assign(view, changes);
    if (!waiting) requestAnimationFrame(paint);
    waiting = true;
  };
  const turn = (right, down) => update({ yaw: view.yaw + right, pitch: view.pitch + down });
  const zoom = (by) => update({ zoom: Math.max(0.001, Math.min(30, view.zoom * by)) });
  const reset = () => { update(start); onchoose(undefined); };
  const [pointsBox, manifoldBox] = ["points", "manifold"].map((name) => html("input",
    { type: "checkbox", onchange: (event) => update({ [name]: event.target.checked }) }));
  const colour = (name) => {
    const points = !hasSurface || name !== "chart";
    [pointsBox.checked, manifoldBox.checked] = [points, view.manifold];
    key.replaceChildren(name === "class" ? classLegend(scene)
      : name === "error" ? ramp("error 0", ERROR_COLOURS, `${number(scene.top_error, 3)} or more`)
        : name ? html("div", { class: "legend" }, "Each patch of colour is one chart.") : "");
    update({ colour: name, points });
  };
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    [last, dragged] = [event, 0];
  };
  canvas.onpointermove = (event) => {
    if (!last) return;
    const right = event.clientX - last.clientX, down = event.clientY - last.clientY;
    [last, dragged] = [event, dragged + Math.hypot(right, down)];
    turn(right / 150, down / 150);
  };
  canvas.onpointercancel = () => { last = null; };
  canvas.onpointerup = (event) => {
    last = null;
    const gap = ({ place }) => Math.hypot(place[0] - event.offsetX, place[1] - event.offsetY);
    const [ring] = rings.filter((each) => gap(each) < 24).sort((a, b) => gap(a) - gap(b));
    if (ring && dragged < 6) onchoose(ring.rank);
  };
  canvas.onkeydown = (event) => {
    const action = {
      ArrowLeft: () => turn(-0.1, 0), ArrowRight: () => turn(0.1, 0), ArrowUp: () => turn(0, -0.1),
      ArrowDown: () => turn(0, 0.1), "+": () => zoom(1.3), "-": () => zoom(1 / 1.3), 0: reset,
    }[event.key];
    if (!action || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    action();
  };
  // Painting during a print would put every triangle into the PDF.
  onLayout(canvas, () => isPrinting || paint());
  colour(colourings[0]);

  const content = [
    html("div", { class: "controls" },
      colourings.length > 1 && chooser("Colour by", colourings, (index) => colour(colourings[index])),
      hasPoints && scene.vertices.length > 0
        && [html("label", {}, pointsBox, " points"), html("label", {}, manifoldBox, " manifold")],
      html("button", { onclick: () => zoom(1.3) }, "Zoom in"),
      html("button", { onclick: () => zoom(1 / 1.3) }, "Zoom out"),
      html("button", { onclick: reset }, "Reset view"),
      html("span", {}, "Drag to turn")),
    canvas, key, readout,
  ];
  const choose = (rank, words) => {
    readout.textContent = words;
    // Step back from the cloud until a far point is in view with it.
    const at = 3 * scene.outliers[scene.ranks.indexOf(rank)];
    const isFar = view.zoom <= 1 && rings.some((ring) => ring.rank === rank && ring.isBeyond);
    const fitting = isFar && (0.4 * SCENE_RADIUS) / view.fill / Math.hypot(...scene.points.slice(at, at + 3));
    update({ chosen: rank, zoom: isFar ? Math.min(view.zoom, fitting) : view.zoom });
  };
  return { content, choose };
}
