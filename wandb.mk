# Both targets contact the W&B service, and need `wandb login`.
export ENTITY

.PHONY: sync dashboard
sync: install ## Upload offline W&B runs: [OUT=runs]
	@$(BIN)/python -m reid_lightning.training.wandb_sync -- "$${OUT:-runs}"

dashboard: install ## Publish the W&B dashboards: ENTITY=user-or-team
	@$(BIN)/python -m reid_lightning.training.wandb_dashboards -- "$${ENTITY:-$$WANDB_ENTITY}"
