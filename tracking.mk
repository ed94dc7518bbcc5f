# TrackEval requires another OpenCV build, which its metrics do not use, so it is installed alone in a directory.
TRACKEVAL := .venv-trackeval

$(TRACKEVAL)/.installed: | install
	$(BIN)/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(TRACKEVAL) trackeval==1.3.0
	touch $@

.PHONY: test-trackeval
test-trackeval: install $(TRACKEVAL)/.installed ## Check HOTA, IDF1 and switches against TrackEval
	REID_TRACKEVAL=$(TRACKEVAL) $(BIN)/pytest tests/tracking/test_tracker_metrics.py
