// Paints a 3-D scene: an orthographic camera over a 2-D canvas, from back to front.

const ERROR_COLOURS = blend([[58, 110, 214], [46, 190, 196], [240, 220, 90], [246, 92, 62]], 64);
const SCENE_RADIUS = 1000, SCENE_BACKGROUND = "#10141f", EDGE = 30;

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
// From straight above, terrain shows no relief, so that view must be far larger to win.
function broadestSide(coordinates) {
  const some = coordinates.slice(0, 3 * 20000).filter((_, i) => Math.floor(i / 3) % 4 === 0);
  let best = { cells: -1 };
  for (const pitch of [0.3, 0.6, 1.25]) {
    for (const yaw of [0.35, 1.2, 1.9, 2.8]) {
      const seen = turned(some, { yaw, pitch }), cells = new Set();
      for (let i = 0; i < seen.length; i += 3) cells.add((seen[i] >> 6) * 4096 + (seen[i + 1] >> 6));
      if (cells.size > best.cells * (pitch > 1 ? 2 : 1.05)) best = { cells: cells.size, yaw, pitch };
    }
  }
  return best;
}

// Charts with neighbouring numbers are neighbours, and the golden angle keeps their hues apart.
const chartColour = (chart, light = 60) => `hsl(${Math.round(chart * 137.5) % 360} 34% ${light}%)`;

// From 0 to 1, under a lamp above the viewer's left shoulder. Both sides of a surface are lit.
function brightness(vertices, a, b, c) {
  const [u, v] = [b, c].map((end) => [0, 1, 2].map((k) => vertices[end + k] - vertices[a + k]));
  const normal = [u[1] * v[2] - u[2] * v[1], u[2] * v[0] - u[0] * v[2], u[0] * v[1] - u[1] * v[0]];
  return Math.abs(0.6 * normal[0] + 0.66 * normal[1] + 0.45 * normal[2]) / (Math.hypot(...normal) || 1);
}

// Returns the rings, each with its rank among the worst points and its place on the canvas. That of a
// point beyond the view is dashed, and waits at the edge.
function paintScene(canvas, scene, view) {
  const width = canvas.clientWidth, height = canvas.clientHeight, pen = canvas.getContext("2d");
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { fillStyle: SCENE_BACKGROUND }).fillRect(0, 0, width, height);
  const points = turned(scene.points, view), vertices = turned(scene.vertices, view);
  const zoom = (view.zoom * Math.min(0.5 * width, view.fill * height)) / SCENE_RADIUS;
  const chosen = scene.outliers[scene.ranks.indexOf(view.chosen)];
  // Zooming in closes on the chosen point, which never leaves the view.
  const pull = chosen == null ? 0 : Math.max(0, 1 - 1 / view.zoom);
  const sides = [width, height], inside = (at, k) => Math.max(EDGE, Math.min(sides[k] - EDGE, at));
  const [x0, y0] = sides.map((side, k) => {
    if (chosen == null) return side / 2;
    const offset = points[3 * chosen + k] * zoom;
    return inside(side / 2 + (1 - pull) * offset, k) - offset;
  });
  const spot = (of, at) => [x0 + of[at] * zoom, y0 + of[at + 1] * zoom];
  const count = points.length / 3, size = count > 8000 ? 2 : count > 1500 ? 3 : 5;
  const edges = scene.edges.length / 2, triangles = scene.triangles.length / 3;
  const depths = new Float32Array(count + edges + triangles), order = [];
  const corners = (i) => (i < count + edges ? scene.edges.slice(2 * (i - count), 2 * (i - count + 1))
    : scene.triangles.slice(3 * (i - count - edges), 3 * (i - count - edges + 1))).map((at) => 3 * at);
  for (let i = 0; i < depths.length; i++) {
    if (!(i < count ? view.points : view.manifold)) continue;
    // A face lies at its farthest corner, so that it does not hide the points upon it.
    depths[i] = i < count ? points[3 * i + 2] : Math.max(...corners(i).map((at) => vertices[at + 2]));
    order.push(i);
  }
  const colourOf = {
    error: (i) => ERROR_COLOURS[scene.levels[i]],
    class: (i) => PALETTE[scene.colours[i]],
    chart: (i) => chartColour(scene.charts[i], 70),
  }[view.colour];
  pen.lineJoin = "round";
  for (const i of order.sort((a, b) => depths[b] - depths[a])) {
    const near = Math.max(0, Math.min(1, 0.5 - depths[i] / SCENE_RADIUS / 1.6));
    if (i < count) {
      const [x, y] = spot(points, 3 * i);
      Object.assign(pen, { globalAlpha: 0.55 + 0.45 * near, fillStyle: colourOf(i) });
      pen.fillRect(x - size / 2, y - size / 2, size, size);
      continue;
    }
    const ends = corners(i);
    pen.beginPath();
    for (const at of ends) pen.lineTo(...spot(vertices, at));
    if (ends.length === 2) {
      pen.globalAlpha = (scene.dim === 1 ? 0.6 : 0.15) + 0.4 * near;
      Object.assign(pen, { strokeStyle: "#fff", lineWidth: scene.dim === 1 ? 2 : 0.7 });
    } else {
      const light = Math.round(14 + 58 * brightness(vertices, ...ends));
      const colour = view.colour === "chart" ? chartColour(scene.triangle_charts[i - count - edges], light)
        : `hsl(222 12% ${0.7 * light}%)`;
      Object.assign(pen, { globalAlpha: 1, fillStyle: colour, strokeStyle: colour, lineWidth: 0.8 });
      pen.closePath();
      pen.fill();
    }
    pen.stroke();
  }
  const rings = scene.outliers.map((at, k) => {
    const place = spot(points, 3 * at), isBeyond = place.some((own, axis) => own < 0 || own > sides[axis]);
    return { rank: scene.ranks[k], place: isBeyond ? place.map(inside) : place, isBeyond };
  });
  paintRings(pen, rings, view.chosen);
  pen.translate(52, height - 48);
  paintAxes(pen, scene, view);
  return rings;
}

// The worst points often lie side by side, so a number is left out where it would cover another.
function paintRings(pen, rings, chosen) {
  Object.assign(pen, { globalAlpha: 1, font: "bold 12px sans-serif", fillStyle: "#fff" });
  const radius = (ring) => (ring.rank === chosen ? 13 : 6), numbered = [];
  const ordered = [...rings].sort((a, b) => (b.rank === chosen) - (a.rank === chosen) || a.rank - b.rank);
  for (const ring of [...ordered].reverse()) {
    pen.beginPath();
    pen.setLineDash(ring.isBeyond ? [3, 3] : []);
    pen.arc(...ring.place, radius(ring), 0, 2 * Math.PI);
    for (const [strokeStyle, lineWidth] of [[SCENE_BACKGROUND, 3.5], [ring.rank === chosen ? "#ffe14d" : "#fff", 1.6]]) {
      Object.assign(pen, { strokeStyle, lineWidth }).stroke();
    }
  }
  pen.setLineDash([]);
  Object.assign(pen, { strokeStyle: SCENE_BACKGROUND, lineWidth: 4, textAlign: "center" });
  for (const ring of ordered) {
    const x = ring.place[0], y = ring.place[1] - radius(ring) - 5;
    if (numbered.some(([u, v]) => Math.abs(u - x) < 18 && Math.abs(v - y) < 13)) continue;
    numbered.push([x, y]);
    pen.strokeText(ring.rank ?? "", x, y);
    pen.fillText(ring.rank ?? "", x, y);
  }
  pen.textAlign = "start";
}

function paintAxes(pen, scene, view) {
  const ends = turned([30, 0, 0, 0, 30, 0, 0, 0, 30], view);
  const names = scene.width > 3 ? ["PC1", "PC2", "PC3"] : scene.axes ?? ["1", "2", "3"];
  Object.assign(pen, { strokeStyle: "#8d97ad", fillStyle: "#b9c2d6", font: "12px sans-serif", lineWidth: 1.2 });
  names.slice(0, scene.width).forEach((name, axis) => {
    pen.beginPath();
    pen.moveTo(0, 0);
    pen.lineTo(ends[3 * axis], ends[3 * axis + 1]);
    pen.stroke();
    pen.fillText(name, ends[3 * axis] * 1.25 - 3, ends[3 * axis + 1] * 1.25 + 4);
  });
}
