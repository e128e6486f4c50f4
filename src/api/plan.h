/* yoke_plan in two halves, for a program that opens the model itself. */
#pragma once

#include "api/model.h"
#include "yoke/plan.h"

/* Changes the settings into those with which the model is opened for planning. */
void api_plan_prepare(yoke_load_settings *model, const yoke_plan_settings *settings);

/* `misfit` gets why the model does not fit, or nothing. */
json_t *api_plan(yoke_model *model, const yoke_load_settings *opened_with, const yoke_plan_settings *settings,
                 char misfit[static ERROR_CAPACITY]);
