# OpenCV's contrib build overwrites the cv2 that the nuScenes devkit needs, so it gets an environment of its own.
OPENCV_VENV := .venv-opencv
OPENCV_PACKAGE := opencv-contrib-python-headless==5.1.0.95

$(OPENCV_VENV)/.installed: | install
	$(BIN)/python -m venv --clear $(OPENCV_VENV)
	$(OPENCV_VENV)/bin/python -m pip install --quiet --no-compile --disable-pip-version-check $(OPENCV_PACKAGE)
	touch $@

.PHONY: bench-kcf
bench-kcf: install $(OPENCV_VENV)/.installed ## Compare KCF with OpenCV's trackers on REID_REAL_DATA/otb
	REID_OPENCV_PYTHON=$(OPENCV_VENV)/bin/python OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.kcf
