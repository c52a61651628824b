// Provenance: the data, judge, weights, versions, time by stage, and the job.

function renderProvenanceSection(suite, models) {
  const { job, started, versions, judge, seconds, directories } = suite.provenance;
  const { floor } = suite.controls;
  const size = `${formatCount(suite.prompt_count, "prompt")} (${suite.lengths.join(", ")}), ${formatCount(suite.samples, "sample")} of each`;
  const facts = [
    ["Run directories", directories?.join(", ")],
    ["Suite", suite.suite], ["Data checksum", suite.checksum], ["Scoring rule", suite.hasJudge && suite.rule], ["Size", size],
    ["Seed", job && String(suite.seed)], ["Judge", suite.judge],
    ["Blank-image floor", floor != null && `${formatPercent(floor, 0)}%`],
    ["OCR", suite.ocr], ...Object.entries(suite.scorers), ["Started", started && formatTimestamp(started)],
    ["Versions", Object.entries(versions ?? {}).map((pair) => pair.join(" ")).join(", ")],
  ];
  const hint = [
    !job && "These results have no job record.",
    directories?.length > 1 && "The job, versions and times are those of the first run directory.",
  ];
  return [
    h("div.columns",
      renderPanel("Data and judge", hint,
        h("dl", facts.filter(([, value]) => value).map(([name, value]) => [h("dt", name), h("dd", value)])),
        h("p", renderDetails("The judge's settings and weights", judge), renderDetails("The suite's source", suite.source))),
      renderStageTimes(seconds)),
    h("div.columns", renderModelDetails(models), job && renderJob(job)),
  ];
}

function formatTimestamp(timestamp) {
  const date = new Date(typeof timestamp === "number" ? 1000 * timestamp : timestamp);
  return Number.isNaN(date.getTime()) ? String(timestamp) : `${date.toISOString().slice(0, 16).replace("T", " ")} UTC`;
}

const selectTimeUnit = (seconds) => (seconds >= 5400 ? ["hours", 3600] : seconds >= 120 ? ["minutes", 60] : ["seconds", 1]);

function renderStageTimes({ gpu_held: gpuSeconds = 0, ...secondsByStage } = {}) {
  const stages = Object.entries(secondsByStage).filter(([, stage]) => stage.loading + stage.working > 0);
  if (!stages.length) return null;
  const [unit, unitSeconds] = selectTimeUnit(Math.max(...stages.map(([, stage]) => stage.loading + stage.working)));
  const traces = ["working", "loading"].map((activity, index) => ({
    type: "bar", orientation: "h", name: activity, marker: { color: getColor(index) }, hovertemplate: `%{x:.1f} ${unit}`,
    y: stages.map(([name]) => escapeLabel(name)), x: stages.map(([, stage]) => stage[activity] / unitSeconds),
  }));
  const [gpuUnit, gpuUnitSeconds] = selectTimeUnit(gpuSeconds);
  const hint = [
    "Summed over workers, and over every job in the run directory.",
    gpuSeconds ? `GPUs were reserved for ${formatFixed(gpuSeconds / gpuUnitSeconds, 1)} GPU-${gpuUnit}.` : "No GPU was used.",
  ];
  const layout = {
    height: 110 + 36 * stages.length, barmode: "stack", bargap: 0.4, showlegend: true,
    x: { title: `worker-${unit}` }, y: { type: "category", autorange: "reversed", ticksuffix: " " },
  };
  return renderPanel("Time by stage", hint, renderChart("Time by stage", traces, layout));
}

function renderModelDetails(visibleModels) {
  const models = visibleModels.filter((model) => model.details);
  if (!models.length) return null;
  const getDetails = () => (models.find(({ name }) => name === getParam("settings.model")) ?? models[0]).details;
  return renderPanel("Models", "Each model's settings, and the digests of its weights.",
    h("div.controls", renderSelect("Settings of", "settings.model", getModelOptions(models))),
    bindContent(h("pre", { tabindex: 0 }), getDetails));
}

function renderJob(job) {
  const href = `data:application/yaml,${encodeURIComponent(job)}`;
  const hint = ["Rerun it with tiif-ray run.", job.includes("<redacted>") && "Fill in its redacted secrets first."];
  return renderPanel("The job", hint,
    h("a.link", { download: "job.yaml", href }, "Save as job.yaml"), h("pre", { id: "job", tabindex: 0 }, job));
}
