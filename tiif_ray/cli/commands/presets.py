import typer

from tiif_ray.cli.options import AsJson, print_json

app = typer.Typer()


@app.command("presets")
def list_presets(as_json: AsJson = False) -> None:
    """List the model presets, for `run --preset` and a job's `preset` key."""
    from tiif_ray.config.presets import load_presets

    presets = load_presets()
    if as_json:
        print_json({name: preset.model_dump(mode="json") for name, preset in presets.items()})
        return
    rows = [("preset", "steps", "guidance", "GiB", "settings from", "model")]
    for name, preset in presets.items():
        settings = preset.settings
        values = settings.get("num_inference_steps"), settings.get("guidance_scale")
        steps, guidance, memory = (
            "-" if v is None else f"{v:g}" for v in (*values, preset.memory_gb)
        )
        rows.append((name, steps, guidance, memory, preset.source, preset.model or "-"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
