/* upstream.h: the engine that runs no model. It plans as the local one does, and hands the prompt to another server.
 *
 *   trip.c   one request, on a thread of its own:  fleet.c ▶ planner ▶ body.c ▶ HTTP ▶ framing.c ▶ response.c ▶ events
 *   desk.c   the scorer, on its own                                                └▶ refusal.c
 *   fleet.c  the replicas, watched by a third; inquiry.c knows how each kind of server tells its limits
 *
 * With no upstream it only scores. */
#pragma once

#include "engine/engine.h"

rf_engine *rf_upstream_open(const rf_engine_config *config, rf_error *err);
