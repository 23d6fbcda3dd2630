// Terrain from above: its shaded relief, and what moved.

function terrainCards(terrain, unit) {
  if (!terrain) return [];
  const { change } = terrain;
  const amount = (value, power = "") => withUnit(number(value, 3), unit, power);
  const size = `North is up, and the map is ${amount(terrain.width)} wide.`;
  const relief = card("Shaded relief", `Lit from the north-west. ${size}`,
    html("img", { class: "map", src: terrain.relief, alt: "Shaded relief of the terrain" }));
  if (!change) return [wide(relief)];
  const caption = change.regions ? "Colour marks the regions that changed beyond doubt."
    : "No place changed beyond its level of detection.";
  const more = change.listed.length < change.regions
    ? ` These are ${whole(change.listed.length)} of ${whole(change.regions)}.` : "";
  return [
    figures([
      ["Fill", amount(change.fill, "³")], ["Cut", amount(change.cut, "³")],
      ["Net", `${signed(change.net)} ± ${amount(change.net_uncertainty, "³")}`],
      ["Area that both scans cover", amount(change.area, "²")],
    ]),
    card("What moved", `${caption} ${size}`,
      html("img", { class: "map", src: change.map, alt: "Map of the change since the run before" }),
      change.regions > 0 && ramp(`cut, to ${amount(change.top)}`,
        ["#ca3c1e", "#e8e8e8", "#2166ac"], `fill, to ${amount(change.top)}`)),
    relief,
    change.regions > 0 && wide(card("Regions that changed",
      `The largest comes first.${more}`, table([
        textColumn("Centre", "place"), column(withUnit("Area", unit, "²"), "area"),
        column(withUnit("Volume", unit, "³"), "volume", signed), column("±", "volume_uncertainty", (v) => number(v, 2)),
        column(withUnit("Peak", unit), "peak", signed),
      ], change.listed))),
  ];
}

const withUnit = (text, unit, power = "") => (unit ? `${text} ${unit}${power}` : text);
