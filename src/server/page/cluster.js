// One model's status: its figures, a picture of its machines and cables, and a card for each rank.

import { $, element } from "./dom.js";

const MACHINE = { width: 64, height: 40, spacing: 132 };
const speeds = Array(61).fill(0);

export const size = (bytes) => (bytes < 1e9 ? `${Math.round(bytes / 1e6)}\u00a0MB` : `${(bytes / 1e9).toFixed(1)}\u00a0GB`);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const held = (rank) => rank.weights_bytes + rank.cache_bytes;
const room = (rank) => rank.weights_bytes + rank.cache_limit_bytes;

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

// On a circle, with the first at the left.
function placesOf(count) {
  const radius = count > 1 ? (1.2 * MACHINE.spacing) / 2 / Math.sin(Math.PI / count) : 0;
  return Array.from({ length: count }, (_, index) => {
    const angle = Math.PI + (2 * Math.PI * (index + (count > 2 ? 0.5 : 0))) / count;
    return { x: radius * Math.cos(angle), y: radius * Math.sin(angle) };
  });
}

// A link's description starts with its kind, and has a semicolon before the reason for a fallback.
const kindOf = (link) => link.match(/^(shared memory|\w+)/)?.[0] ?? "";

function cable(from, to, link, broken) {
  const state = broken ? "broken" : link.includes(";") ? "degraded" : kindOf(link) === "RDMA" ? "fast" : "";
  const ends = { x1: from.x, y1: from.y, x2: to.x, y2: to.y };
  return shape("line", { class: `cable ${state}`, ...ends }, shape("title", {}, link));
}

// Its labels lie on the side that faces away from the cables. A missing host has a `reason`, and no figures.
function machine({ x, y }, rank) {
  const { width, height } = MACHINE;
  const state = rank.reason ? "missing" : rank.state;
  const slot = { x: 8 - width / 2, y: 6, height: 7, rx: 2 };
  const bar = (kind, bytes) => shape("rect", { class: kind, ...slot, width: ((width - 16) * bytes) / (room(rank) || 1) });
  const name = rank.host.length > 18 ? `${rank.host.slice(0, 17)}…` : rank.host;
  const top = y < -1 ? -height / 2 - 20 : height / 2 + 15;
  return shape(
    "g",
    { class: `machine ${state}`, transform: `translate(${x} ${y})` },
    shape("title", {}, `${rank.host}: ${rank.reason ?? state}`),
    shape("rect", { class: "case", x: -width / 2, y: -height / 2, width, height, rx: 8 }),
    shape("circle", { cx: width / 2 - 11, cy: -8, r: 3.5 }),
    shape("text", { class: "device", x: slot.x, y: -4 }, rank.device?.match(/^\w{1,5}/)?.[0].toUpperCase() ?? ""),
    ...(rank.reason ? [] : [shape("rect", { class: "slot", ...slot, width: width - 16 })]),
    ...(rank.reason ? [] : [bar("cache", held(rank)), bar("weights", rank.weights_bytes)]),
    shape("text", { y: top }, name),
    shape("text", { class: "detail", y: top + 13 }, state === "ready" ? `${size(held(rank))} of ${size(room(rank))}` : state),
  );
}

function drawPicture(ranks, missing, busy) {
  const all = [...ranks, ...missing];
  const places = placesOf(all.length);
  const cables = ranks.flatMap((rank, number) =>
    rank.links.slice(0, number).map((link, peer) => {
      const broken = rank.state !== "ready" || ranks[peer].state !== "ready";
      return cable(places[number], places[peer], link, broken);
    }),
  );
  const reach = (axis, margin) => Math.max(0, ...places.map((place) => Math.abs(place[axis]))) + margin;
  const [x, y] = [Math.max(150, reach("x", 62)), reach("y", 56)];
  $("picture").setAttribute("viewBox", `${-x} ${-y} ${2 * x} ${2 * y}`);
  $("picture").setAttribute("class", busy ? "busy" : "");
  $("picture").replaceChildren(...cables, ...all.map((rank, index) => machine(places[index], rank)));
  const kinds = new Set(ranks.flatMap((rank, number) => rank.links.slice(0, number).map(kindOf)));
  $("cables").textContent = kinds.size ? `Linked by ${[...kinds].join(" and ")}` : "";
}

function card(rank, number, ranks) {
  const layers = ranks.at(-1).first_layer + ranks.at(-1).layers;
  const last = rank.first_layer + rank.layers - 1;
  const peers = new Map();
  rank.links.forEach((link, peer) => peer !== number && peers.set(link, [...(peers.get(link) ?? []), peer]));
  const lines = [
    `${rank.device}, ${counted(rank.threads, "thread")}`,
    rank.layers ? `Layers ${rank.first_layer}–${last} of ${layers}` : "No layers",
    `Weights ${size(rank.weights_bytes)}, KV cache ${size(rank.cache_bytes)} of ${size(rank.cache_limit_bytes)}`,
    ...[...peers].map(([link, numbers]) => `To rank ${numbers.join(", ")}: ${link}`),
  ];
  const title = [element("span", `state ${rank.state}`, rank.state), element("b", "", `Rank ${number} on ${rank.host}`)];
  return element("section", "rank", ...title, ...lines.map((line) => element("small", "", line)));
}

function splitOf({ ranks = [], stages, state }) {
  if (ranks.length < 2) return ranks.length ? "One rank" : `This model is ${state === "unloaded" ? "not loaded" : state}`;
  return `${ranks.length} ranks ${stages === 1 ? "with tensor parallelism" : `in a pipeline of ${counted(stages, "stage")}`}`;
}

export function showCluster(status) {
  const { ranks = [], missing = [], generation_tps = 0 } = status;
  for (const figure of $("figures").querySelectorAll("dd")) figure.textContent = status[figure.id]?.toLocaleString() ?? "–";
  speeds.shift();
  speeds.push(generation_tps);
  const fastest = Math.max(1, ...speeds);
  $("history").setAttribute("points", speeds.map((speed, x) => `${x},${20 - (18 * speed) / fastest}`).join(" "));
  $("split").textContent = splitOf(status);
  drawPicture(ranks, missing, status.running > 0);
  const faults = missing.map(({ host, reason }) => element("p", "error", `${host} is missing: ${reason}`));
  $("ranks").replaceChildren(...faults, ...ranks.map(card));
}
