// The 3-D view: an orthographic camera over a 2-D canvas, which paints from back to front.

const ERROR_COLOURS = blend([[58, 110, 214], [46, 190, 196], [240, 220, 90], [246, 92, 62]], 64);
const SCENE_RADIUS = 1000;

function turned(coordinates, { yaw, pitch }) {
  const [cy, sy, cp, sp] = [Math.cos(yaw), Math.sin(yaw), Math.cos(pitch), Math.sin(pitch)];
  const result = new Float32Array(coordinates.length);
  for (let i = 0; i < coordinates.length; i += 3) {
    const away = coordinates[i] * sy + coordinates[i + 1] * cy, up = coordinates[i + 2];
    result[i] = coordinates[i] * cy - coordinates[i + 1] * sy;
    result[i + 1] = -(up * cp + away * sp);
    result[i + 2] = away * cp - up * sp;
  }
  return result;
}

// Start from the side on which the cloud looks largest, so that a sheet is not seen edge on.
function broadestSide(coordinates) {
  const some = coordinates.slice(0, 3 * 20000).filter((_, i) => Math.floor(i / 3) % 4 === 0);
  let best = { cells: -1 };
  for (const pitch of [0.35, 0.8, 1.25]) {
    for (const yaw of [0.35, 1.2, 1.9, 2.8]) {
      const seen = turned(some, { yaw, pitch }), cells = new Set();
      for (let i = 0; i < seen.length; i += 3) cells.add((seen[i] >> 6) * 4096 + (seen[i + 1] >> 6));
      if (cells.size > best.cells * 1.05) best = { cells: cells.size, yaw, pitch };
    }
  }
  return best;
}

function paintScene(canvas, scene, view) {
  const width = canvas.clientWidth, height = canvas.clientHeight, pen = canvas.getContext("2d");
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.translate(width / 2, height / 2);
  const points = turned(scene.points, view), vertices = turned(scene.vertices, view);
  const zoom = (view.zoom * 0.52 * Math.min(width, height)) / SCENE_RADIUS;
  const count = points.length / 3, size = count > 8000 ? 2 : count > 1500 ? 3 : 5;
  const depths = new Float32Array(count + scene.edges.length / 2), order = [];
  for (let i = 0; i < depths.length; i++) {
    depths[i] = i < count ? points[3 * i + 2] : vertices[3 * scene.edges[2 * (i - count)] + 2];
    if (i < count ? view.points : view.manifold) order.push(i);
  }
  pen.strokeStyle = "#fff";
  pen.lineWidth = scene.dim === 1 ? 2 : 0.7;
  for (const i of order.sort((a, b) => depths[b] - depths[a])) {
    const near = Math.max(0, Math.min(1, 0.5 - depths[i] / SCENE_RADIUS / 1.6));
    if (i < count) {
      pen.globalAlpha = 0.55 + 0.45 * near;
      pen.fillStyle = view.byClass ? PALETTE[scene.colours[i]] : ERROR_COLOURS[scene.levels[i]];
      pen.fillRect(points[3 * i] * zoom - size / 2, points[3 * i + 1] * zoom - size / 2, size, size);
    } else {
      const a = 3 * scene.edges[2 * (i - count)], b = 3 * scene.edges[2 * (i - count) + 1];
      pen.globalAlpha = (scene.dim === 1 ? 0.6 : 0.15) + 0.4 * near;
      pen.beginPath();
      pen.moveTo(vertices[a] * zoom, vertices[a + 1] * zoom);
      pen.lineTo(vertices[b] * zoom, vertices[b + 1] * zoom);
      pen.stroke();
    }
  }
  Object.assign(pen, { globalAlpha: 1, lineWidth: 1.2, strokeStyle: ERROR_COLOURS[63] });
  for (const i of view.points ? scene.outliers : []) {
    pen.beginPath();
    pen.arc(points[3 * i] * zoom, points[3 * i + 1] * zoom, 6, 0, 2 * Math.PI);
    pen.stroke();
  }
  pen.translate(60 - width / 2, height / 2 - 56);
  paintAxes(pen, scene, view);
}

function paintAxes(pen, scene, view) {
  const ends = turned([30, 0, 0, 0, 30, 0, 0, 0, 30], view);
  const names = scene.width > 3 ? ["PC1", "PC2", "PC3"] : scene.axes ?? ["1", "2", "3"];
  Object.assign(pen, { strokeStyle: "#8d97ad", fillStyle: "#b9c2d6", font: "11px sans-serif" });
  names.slice(0, scene.width).forEach((name, axis) => {
    pen.beginPath();
    pen.moveTo(0, 0);
    pen.lineTo(ends[3 * axis], ends[3 * axis + 1]);
    pen.stroke();
    pen.fillText(name, ends[3 * axis] * 1.25 - 3, ends[3 * axis + 1] * 1.25 + 4);
  });
}

function classLegend(scene) {
  const entries = scene.legend.map((label, index) => [className(label), PALETTE[index]]);
  const other = PALETTE.length - 1;
  return legend(scene.colours.includes(other) ? [...entries, ["others", PALETTE[other]]] : entries);
}

function cloudView(scene) {
  const side = scene.width < 3 ? { yaw: 0, pitch: Math.PI / 2 }
    : broadestSide(scene.points.length ? scene.points : scene.vertices);
  const view = { ...side, zoom: 1, points: true, manifold: true, byClass: false };
  const canvas = html("canvas", { class: "cloud", tabindex: 0, "aria-label": "The cloud and its fit" });
  const key = html("div");
  let waiting = false;
  const update = (changes) => {
    Object.assign(view, changes);
    if (waiting) return;
    waiting = true;
    requestAnimationFrame(() => { waiting = false; paintScene(canvas, scene, view); });
  };
  const turn = (right, down) => update({ yaw: view.yaw + right, pitch: view.pitch + down });
  const zoom = (by) => update({ zoom: Math.max(0.1, Math.min(30, view.zoom * by)) });
  const colour = (byClass) => {
    key.replaceChildren(byClass ? classLegend(scene)
      : ramp("error 0", ERROR_COLOURS, `${number(scene.top_error, 3)} or more; the worst are ringed`));
    update({ byClass });
  };
  canvas.onpointerdown = (event) => canvas.setPointerCapture(event.pointerId);
  canvas.onpointermove = (event) => {
    if (event.buttons) turn(event.movementX / 150, event.movementY / 150);
  };
  canvas.onkeydown = (event) => {
    const step = { ArrowLeft: [-0.1, 0], ArrowRight: [0.1, 0], ArrowUp: [0, -0.1], ArrowDown: [0, 0.1] };
    if (!step[event.key]) return;
    event.preventDefault();
    turn(...step[event.key]);
  };
  new ResizeObserver(() => paintScene(canvas, scene, view)).observe(canvas);
  if (scene.points.length) colour(false);

  const toggle = (name) => html("label", {}, html("input",
    { type: "checkbox", checked: "", onchange: (event) => update({ [name]: event.target.checked }) }),
  ` ${name}`);
  return [
    html("div", { class: "controls" },
      scene.colours && chooser("Colour by", ["error", "class"], (index) => colour(index === 1)),
      scene.points.length > 0 && scene.edges.length > 0 && ["points", "manifold"].map(toggle),
      html("button", { onclick: () => zoom(1.3) }, "Zoom in"),
      html("button", { onclick: () => zoom(1 / 1.3) }, "Zoom out"),
      html("span", {}, "Drag to turn")),
    canvas, key,
  ];
}
