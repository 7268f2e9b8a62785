
// The report. report/run_folder.cc makes its data; there, null stands for a number that is unknown or not finite.

const { runs, made } = JSON.parse(document.getElementById("data").textContent);
const several = runs.length > 1;
runs.forEach((run, index) => Object.assign(run, { colour: `c${index % 8}`, shown: true }));
const view = { keep: 0.7, log: false, epochs: false };

const kListedRanks = 8;
const kCurveTitles = { loss: "Training loss", eval_loss: "Evaluation loss", learning_rate: "Learning rate", grad_norm: "Gradient norm", loss_scale: "Loss scale" };
const kCategories = { weights: "c0", gradients: "c4", moments: "c3", activations: "c1", communication: "c2", reserve: "grey" };
const labelOf = (category) => (category === "moments" ? "optimizer state" : category);
const kPhaseColours = ["c0", "c3", "c2", "c1", "c4", "grey"];
const kStatusTexts = { finished: "Finished", unfinished: "Not finished", stopped: "Stopped early", failed: "Failed" };

const runLabel = (run) => [swatch(run.colour), run.name];
const statusOf = (run) => html("span", { class: `status ${run.status}` }, kStatusTexts[run.status]);
const card = (title, remark, ...content) => html("div", { class: "card" }, html("header", {}, html("h3", {}, title), html("p", {}, remark)), content);
const legend = (entries) => html("p", { class: "legend" }, entries.map(([colour, text]) => html("span", {}, swatch(colour), text)));
const table = (kind, head, rows) =>
  html("div", { class: "scroll" }, html("table", { class: kind },
    html("tr", {}, head.map((cell) => html("th", {}, cell))),
    rows.map((row) => html("tr", {}, row.map((cell, column) => html("td", kind === "runs" ? { "data-label": head[column] } : {}, cell))))));

function section(id, title, lead, cards) {
  cards = cards.filter(Boolean);
  return cards.length > 0 && html("section", { id }, html("h2", {}, title), html("p", { class: "lead" }, lead), html("div", { class: "cards" }, cards));
}

// The rows of the first ranks, with the others behind a click.
function rankBars(rows) {
  const rest = rows.slice(kListedRanks);
  return [
    html("div", { class: "bars" }, rows.slice(0, kListedRanks)),
    rest.length > 0 && html("details", {}, html("summary", {}, counted(rest.length, "more rank")), html("div", { class: "bars" }, rest)),
  ];
}

// Headline figures: label -> [value, remark]. A figure that the run lacks is left out.
function figuresOf(run) {
  const { latest, results, plan } = run;
  const figures = { Steps: [whole(run.step), [run.total_steps > 0 && `of ${whole(run.total_steps)}`, finite(latest.epoch) && `epoch ${number(latest.epoch, 3)}`].filter(Boolean).join(", ")] };
  for (const key of ["loss", "eval_loss"].filter((name) => run.curves[name]?.length)) {
    const text = finite(latest[key]) ? latest[key].toFixed(4) : html("span", { class: "alarm" }, key === "loss" && run.skipped_steps > 0 ? "skipped" : "not finite");
    figures[kCurveTitles[key]] = [text, `at step ${whole(run.curves[key].at(-1)[0])}`];
  }
  const speed = results?.train_runtime > 0 ? results.train_tokens / results.train_runtime : latest.throughput;
  if (speed > 0) figures["Tokens/s"] = [whole(speed), latest.total_tokens > 0 ? `${brief(latest.total_tokens)} tokens` : ""];
  const seconds = results?.train_runtime ?? latest.train_runtime;
  if (finite(seconds)) figures.Time = [duration(seconds), results?.resumed_from_step ? `since step ${whole(results.resumed_from_step)}` : "of training"];
  const peaks = plan ? plan.ranks.map((_, rank) => peakOf(run, rank)).filter((peak) => peak.measured > 0) : [];
  if (peaks.length) {
    const { measured, planned } = peaks.reduce((a, b) => (b.measured > a.measured ? b : a));
    figures["Peak memory"] = [bytes(measured), `${percent(measured / planned)} of the plan`];
  }
  if (run.skipped_steps > 0) figures.Skipped = [html("span", { class: "alarm" }, whole(run.skipped_steps)), "steps not finite"];
  return figures;
}

function overview() {
  const eyebrow = html("p", { class: "eyebrow" }, "shardfit report");
  if (several) {
    const figures = runs.map(figuresOf);
    const labels = ["Steps", "Training loss", "Evaluation loss", "Tokens/s", "Time", "Peak memory", "Skipped"].filter((label) => figures.some((one) => label in one));
    const rows = runs.map((run, index) => [runLabel(run), statusOf(run), ...labels.map((label) => figures[index][label]?.[0] ?? "–")]);
    return [html("header", {}, eyebrow, html("h1", {}, `${runs.length} runs compared`)), html("div", { class: "card block" }, table("runs", ["Run", "Status", ...labels], rows))];
  }
  const [run] = runs;
  const { settings, plan } = run;
  const facts = [
    settings && [settings.model_name_or_path, settings.finetuning_type, settings.compute_dtype],
    plan ? [`${brief(plan.parameters)} parameters`, `ZeRO stage ${plan.stage}`, `${plan.ranks.length} × ${plan.ranks[0]?.device}`] : `from ${run.source}`,
  ];
  const tiles = Object.entries(figuresOf(run)).map(([label, [value, remark]]) => html("div", { class: "card" }, html("p", {}, label), html("b", {}, value), html("p", {}, remark)));
  return [
    html("header", {}, eyebrow, html("h1", {}, run.name), html("p", { class: "soft" }, statusOf(run), facts.flat().filter(Boolean).join(" · "))),
    html("div", { class: "tiles" }, tiles),
  ];
}

function notices(run) {
  const silence = finite(run.silent_seconds) && run.source.endsWith(".jsonl") && `The log's last line was ${duration(Math.max(run.silent_seconds, 1))} old when this page was made.`;
  const texts = [
    run.status === "failed" && `The run failed: ${run.reason}`,
    run.status === "stopped" && `The run stopped early: ${run.reason}.`,
    run.status === "unfinished" && !run.source && "The log has no step yet.",
    run.status === "unfinished" && silence && `Still running, or interrupted. ${silence}`,
    ...run.warnings,
  ];
  return texts.filter(Boolean).map((text) => html("p", { class: `card block notice ${run.status}` }, several && html("b", {}, runLabel(run), ": "), text));
}

function pointsOf(run, key) {
  return (run.curves[key] ?? []).map(([last, epoch, value, low = value, high = value, first = last, good = Number(finite(value)), gaps = 1 - good]) => {
    const step = (first + last) / 2;
    return { x: view.epochs ? (epoch * step) / (last || 1) : step, value, low, high, first, last, finite: good, gaps };
  });
}

function curveCard(key) {
  const title = kCurveTitles[key] ?? key.replace(/^eval_/, "Evaluation ").replaceAll("_", " ");
  const height = key === "loss" ? 340 : 220;
  const overlaid = key === "loss" && runs.some((run) => run.curves.eval_loss?.length);
  const box = chart(height, (width) => {
    const shown = runs.filter((run) => run.shown);
    const ends = shown.map((run) => (view.epochs ? run.latest.epoch : run.step));
    const series = shown.map((run) => ({ name: several ? run.name : "training", colour: run.colour, points: pointsOf(run, key) }));
    const evaluations = shown.map((run) => ({ name: several ? `${run.name}, evaluation` : "evaluation", colour: several ? run.colour : "c1", points: pointsOf(run, "eval_loss"), dashed: true }));
    return drawLines(width, height, overlaid ? [...series, ...evaluations] : series, {
      title,
      xName: view.epochs ? "epoch" : "step",
      xEnd: Math.max(most(ends), 0) || 1,
      log: view.log && key !== "learning_rate",
      keep: key === "loss" || key === "grad_norm" ? view.keep : 0,
      named: several || overlaid,
    });
  });
  const hasGaps = runs.some((run) => pointsOf(run, key).some((point) => point.gaps > 0));
  return fill(card(title, [overlaid && "Dashed: evaluation loss", hasGaps && "× skipped or not finite"].filter(Boolean).join(" · "), box), { class: key === "loss" ? "card whole" : "card", id: `curve-${key}` }, []);
}

function skippedCard() {
  const rows = runs.filter((run) => run.skipped_steps > 0).map((run) => {
    const rest = run.skipped_steps - run.skips.length;
    const items = [...run.skips.map(({ step, reason }) => `Step ${whole(step)}: ${reason}`), ...(rest > 0 ? [`${whole(rest)} more are in ${run.source}.`] : [])];
    return html("details", run.skips.length <= 5 ? { open: "" } : {},
      html("summary", {}, several && [runLabel(run), ": "], `${whole(run.skipped_steps)} of ${counted(run.step, "step")}`),
      html("ul", {}, items.map((item) => html("li", {}, item))));
  });
  return rows.length > 0 && fill(card("Skipped steps", "They left the weights as they were, and are in no mean.", rows), { class: "card whole", id: "skipped" }, []);
}

function curves() {
  const present = new Set(runs.flatMap((run) => Object.keys(run.curves)));
  const keys = [...new Set([...Object.keys(kCurveTitles), ...present])].filter((key) => present.has(key));
  if (!keys.length) return false;
  const grid = html("div", { class: keys.length === 5 ? "grid roomy" : "grid" }, keys.map(curveCard), skippedCard());
  const control = (attributes, text, input, change) => {
    const oninput = (event) => {
      change(event.target);
      for (const box of grid.querySelectorAll(".chart")) box.redraw();
    };
    return html("label", attributes, html("input", { type: "checkbox", autocomplete: "off", ...input, oninput }), text);
  };
  const hasEpochs = runs.every((run) => Object.values(run.curves).every((points) => points.every((point) => finite(point[1]))));
  const toolbar = html("div", { class: "toolbar" },
    several && runs.map((run) => control({ colour: run.colour }, run.name, { checked: "" }, (input) => (run.shown = input.checked))),
    control(several ? { class: "first-control" } : {}, "Smoothing", { type: "range", min: 0, max: 0.98, step: 0.02, value: view.keep }, (input) => (view.keep = Number(input.value))),
    control({}, "Log scale", {}, (input) => (view.log = input.checked)),
    hasEpochs && control({}, "By epoch", {}, (input) => (view.epochs = input.checked)));
  return html("section", { id: "curves" }, html("h2", {}, "Curves"), toolbar, grid);
}

const tierBytes = (rank, tier) => sum(Object.values(rank.tiers[tier] ?? {}));

// On a CPU the measured peak is the whole process's, so it covers the device and host tiers together.
function peakOf(run, index) {
  const rank = run.plan.ranks[index];
  return {
    planned: tierBytes(rank, "device") + (run.plan.device === "cpu" ? tierBytes(rank, "host") : 0),
    measured: run.results?.measured?.[index] ?? (index === 0 ? run.latest.peak_bytes : null),
  };
}

function memoryCard(run) {
  const { plan } = run;
  if (!plan) return false;
  const onCpu = plan.device === "cpu";
  const sizesOf = (one) => one.plan?.ranks.flatMap((rank, index) => [...Object.values(peakOf(one, index)), tierBytes(rank, "host"), tierBytes(rank, "disk")]) ?? [];
  const full = most(runs.flatMap(sizesOf)); // One scale for all runs.
  const rows = plan.ranks.map((rank, index) => {
    const tierBar = (tier, offset = 0) => {
      const parts = Object.entries(kCategories).map(([category, colour]) => {
        const size = rank.tiers[tier]?.[category] ?? 0;
        return { size, colour, text: `${labelOf(category)}: ${bytes(size)}` };
      });
      return tierBytes(rank, tier) > 0 && bar(tier, [{ size: offset, colour: "wash" }, ...parts], full, bytes(tierBytes(rank, tier)));
    };
    const { planned, measured } = peakOf(run, index);
    const over = measured > planned;
    const figure = html("b", over ? { class: "alarm" } : {}, measured > 0 && bytes(measured));
    const measuredBar = measured > 0 && bar(run.results ? "measured" : "so far", [{ size: measured, colour: over ? "alarm" : "ink" }], full, figure);
    const remark = [measured > 0 && `used ${percent(measured / planned)} of the ${bytes(planned)} planned`, `device budget ${bytes(rank.budget)}`];
    return [
      html("h4", {}, `Rank ${index}`, html("span", { class: "soft" }, remark.filter(Boolean).join(" · "))),
      tierBar("device"),
      onCpu ? [tierBar("host", tierBytes(rank, "device")), measuredBar] : [measuredBar, tierBar("host")],
      tierBar("disk"),
    ];
  });
  const used = Object.entries(kCategories).filter(([category]) => plan.ranks.some((rank) => Object.values(rank.tiers).some((tier) => tier[category] > 0)));
  const remarks = [...plan.warnings.map((warning) => `Warning: ${warning}`), ...plan.reasons];
  return card(several ? runLabel(run) : "Planned and measured", onCpu ? "On a CPU, the measure covers device and host." : "The measure covers the device.",
    rankBars(rows),
    legend(used.map(([category, colour]) => [colour, labelOf(category)])),
    remarks.length > 0 && html("details", {}, html("summary", {}, "Why the plan is as it is"), html("ul", {}, remarks.map((text) => html("li", {}, text)))));
}

function timeCard(run) {
  const { results, plan } = run;
  if (!run.ours) return false;
  const title = several ? runLabel(run) : "One step";
  const planned = plan?.step_seconds > 0 && `${duration(plan.step_seconds)} planned`;
  const steps = run.step - (results?.resumed_from_step ?? 0);
  if (!results?.phases || !(steps > 0)) return card(title, planned, html("p", { class: "soft" }, "The time by phase is written when the run ends."));

  const total = results.train_runtime;
  const rest = results.phases[0].seconds.map((_, rank) => Math.max(total - sum(results.phases.map(({ seconds }) => seconds[rank])), 0));
  const phases = [...results.phases, { label: "other", seconds: rest }].map((phase, index) => ({ ...phase, colour: kPhaseColours[index] }));
  const rows = rest.map((_, rank) => {
    const parts = phases.map(({ label, colour, seconds }) => ({ size: seconds[rank], colour, text: `${label}: ${duration(seconds[rank] / steps)}` }));
    return bar(`Rank ${rank}`, parts, total, `${percent(sum(parts.slice(0, 3).map(({ size }) => size)) / total)} at work`);
  });
  const means = phases.map(({ label, colour, seconds }) => {
    const mean = sum(seconds) / seconds.length;
    return [[swatch(colour), label], duration(mean / steps), percent(mean / total)];
  });
  const remark = [`${duration(total / steps)} measured`, planned, finite(results.share_of_peak) && `MFU ${percent(results.share_of_peak)}`];
  return card(title, remark.filter(Boolean).join(" · "), rankBars(rows), html("div", { class: "block" }, table("figures", ["Phase", "Per step", "Share"], means)));
}

function lengthsCard(run) {
  const { lengths } = run;
  if (!lengths?.train) return false;
  const splits = [["training", lengths.train, run.colour], ["evaluation", lengths.evaluation, "grey"]].filter(([, split]) => split);
  const series = splits.map(([name, { bins, rows }, colour]) => ({ name, colour, counts: bins, shares: bins.map((count) => count / rows) }));
  const title = "Row lengths";
  const measures = {
    Rows: (split) => whole(split.rows),
    "Tokens (in the loss)": (split) => `${brief(split.tokens)} (${percent(split.targets / split.tokens)})`,
    "Median row": (split) => whole(split.median),
    "95th percentile": (split) => whole(split.p95),
    "Longest row": (split) => whole(split.longest),
  };
  const rows = Object.entries(measures).map(([label, measure]) => [label, ...splits.map(([, split]) => measure(split))]);
  return card(several ? runLabel(run) : title, run.settings?.cutoff_len > 0 && `cutoff_len ${whole(run.settings.cutoff_len)}`,
    chart(180, (width) => drawHistogram(width, 180, series, { title, xName: "tokens in a row", binWidth: lengths.bin_tokens })),
    table("figures", ["", ...splits.map(([name, , colour]) => [swatch(colour), name])], rows));
}

function settingsCards() {
  const known = runs.filter((run) => run.settings);
  const text = (value) => {
    if (Array.isArray(value)) return value.join(", ");
    if (typeof value === "number") return value !== 0 && Math.abs(value) < 1e-3 ? value.toExponential() : String(value);
    return typeof value === "string" ? value : (JSON.stringify(value) ?? "–");
  };
  const keys = [...new Set(known.flatMap((run) => Object.keys(run.settings)))];
  const differing = keys.filter((key) => new Set(known.map((run) => text(run.settings[key]))).size > 1);
  const shared = keys.filter((key) => !differing.includes(key));
  const title = known.length > 1 ? "What is the same" : several ? known.map(runLabel) : "As resolved";
  return [
    differing.length > 0 && card("What differs", "", table("", ["", ...known.map(runLabel)], differing.map((key) => [html("span", { class: "soft key" }, key), ...known.map((run) => text(run.settings[key]))]))),
    shared.length > 0 && card(title, "", html("dl", { class: "settings" }, shared.map((key) => html("div", {}, html("dt", {}, key), html("dd", {}, text(known[0].settings[key])))))),
  ].map((one) => one && fill(one, { class: "card whole" }, []));
}

document.title = `${runs.map((run) => run.name).join(", ")} · shardfit report`;
fill(document.body, {}, [
  overview(),
  runs.map(notices),
  curves(),
  section("memory", "Memory", "What the plan gave each rank in each tier, and the peak that the system or the driver measured.", runs.map(memoryCard)),
  html("div", { class: several ? "" : "cards" },
    section("time", "Time", "Where a step's time went.", runs.map(timeCard)),
    section("data", "Data", "The rows after templating and cutting. None is padded.", runs.map(lengthsCard))),
  section("settings", "Settings", "The values that were acted on, defaults included.", settingsCards()),
  html("footer", {}, `Made by shardfit report on ${new Date(1000 * made).toLocaleString()}.`),
]);
for (const box of document.querySelectorAll(".chart")) box.redraw();
