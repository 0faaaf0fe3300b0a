PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
READY := .venv/installed
STAMP := $(shell date +%Y-%m-%d_%H-%M-%S)
TRAIN := $(BIN)/python -m src.train
need = $(if $($(1)),,$(error give $(1)=$(2)))
DATA = $(call need,CLEAN,DIRECTORY)$(call need,REAL,DIRECTORY)'data.clean="$(CLEAN)"' 'data.real="$(REAL)"'

.PHONY: setup test lint demo bench check-gpu dashboard reproduce models check-install

setup: $(READY)

$(READY): pyproject.toml constraints.txt .python-version
	$(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[iqa,identify,onnx,dashboard,fits,slurm,tensorboard,ui,dev]'
	@# pyiqa brings a second OpenCV, which overwrites the first and needs a display's libraries.
	$(BIN)/pip install --quiet --constraint constraints.txt --force-reinstall --no-deps opencv-python-headless
	touch $@

test: $(READY)
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: OUT = runs/demo/$(STAMP)
demo: PHOTO = "$$($(BIN)/python -c 'import skimage.data; print(skimage.data.data_dir)')/coffee.png"
demo: $(READY)
	$(TRAIN) experiment=realatm preset=demo camera=quiet 'out="$(OUT)"'
	$(BIN)/realatm simulate $(PHOTO) -o "$(OUT)/hazy.mp4" --frames 24
	$(BIN)/realatm restore "$(OUT)/hazy.mp4" -o "$(OUT)/restored.mp4" --model "$(OUT)" --compare
	$(BIN)/realatm restore "$(OUT)/hazy.mp4" -o "$(OUT)/before_after.png" --model "$(OUT)" --compare --still --end 0.04

bench: $(READY)
	$(BIN)/python benchmarks/speed.py $(ARGS)

check-gpu: $(READY)
	$(BIN)/python benchmarks/check_gpu.py $(ARGS)

dashboard: $(READY)
	$(call need,ENTITY,your W&B user or team; with no account run: realatm curves runs)
	$(BIN)/realatm dashboard --entity "$(ENTITY)"

# Repeating either command resumes it. ARGS takes Hydra overrides, such as preset=cpu or schedule.epochs=20.
reproduce: OUT = runs/reproduce
reproduce: VALIDATION = $(if $(BRISQUE),'validation.brisque="$(BRISQUE)"')
reproduce: MODELS = --model "synatm=$(OUT)/synatm" --model "realatm=$(OUT)/realatm" --overwrite
reproduce: $(READY)
	$(call need,TEST,DIRECTORY of real test footage)
	$(TRAIN) experiment=synatm $(DATA) $(VALIDATION) $(ARGS) 'out="$(OUT)/synatm"'
	$(TRAIN) experiment=realatm $(DATA) $(VALIDATION) $(ARGS) 'out="$(OUT)/realatm"'
	$(BIN)/realatm evaluate "$(TEST)" $(MODELS) $(if $(BRISQUE),--brisque "$(BRISQUE)") -o "$(OUT)/report"
	$(if $(GALLERY)$(PROBES),$(BIN)/realatm identify --gallery "$(GALLERY)" --probes "$(PROBES)" $(MODELS) -o "$(OUT)/identification")
	$(BIN)/realatm tables "$(OUT)" --wandb

# The shipped models continue earlier ones, which are taken from the repository's history.
models: OUT = runs/models
models: FROM = 286b2a6:src/realatm/restoration/weights
models: VIDEO_FROM = e837708:src/realatm/restoration/weights
models: $(READY)
	mkdir -p "$(OUT)"
	git show $(FROM)/synatm.safetensors > "$(OUT)/first_synatm.safetensors"
	git show $(FROM)/video.safetensors > "$(OUT)/first_video.safetensors"
	git show $(VIDEO_FROM)/video.safetensors > "$(OUT)/second_video.safetensors"
	$(TRAIN) preset=shipped experiment=synatm $(DATA) $(ARGS) 'init="$(OUT)/first_synatm.safetensors"' 'out="$(OUT)/synatm"'
	$(TRAIN) preset=shipped $(DATA) $(ARGS) 'init="$(OUT)/first_synatm.safetensors"' 'distillation.model="$(OUT)/first_video.safetensors"' 'out="$(OUT)/realatm"'
	$(TRAIN) preset=shipped_video $(DATA) $(ARGS) 'init="$(OUT)/second_video.safetensors"' 'out="$(OUT)/video"'

check-install:
	PYTHON=$(PYTHON) bash tests/check_install.sh
