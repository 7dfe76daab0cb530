"""Each file here has one standard stage. `conf/pipeline/generate.yaml` shows their order and their wires."""
