#include "engine/prefill_eta.h"

#include <math.h>

enum { FEWEST_TIMED_STEPS = 3 };

void forecast_note(struct forecast *forecast, size_t done, double time)
{
    /* The first step only starts the clock: it fills the pipeline, and touches memory for the first time. */
    if (forecast->steps++ > 0) {
        double tokens = (double)(done - forecast->done), x = (double)done - tokens / 2,
               y = (time - forecast->time) / tokens;
        forecast->tokens += tokens;
        forecast->x += tokens * x;
        forecast->y += tokens * y;
        forecast->xx += tokens * x * x;
        forecast->xy += tokens * x * y;
        forecast->yy += tokens * y * y;
    }
    forecast->done = done;
    forecast->time = time;
}

double forecast_seconds(const struct forecast *forecast, size_t total)
{
    if (forecast->done == total)
        return 0;
    if (forecast->steps <= FEWEST_TIMED_STEPS)
        return -1;
    double x = forecast->x / forecast->tokens, y = forecast->y / forecast->tokens;
    double spread = forecast->xx - forecast->x * x, slope = (forecast->xy - forecast->x * y) / spread;
    /* Jitter in a few early steps, carried over a long prompt, would be hours. So the slope counts only as
     * far as it exceeds its standard error. */
    double unexplained = fmax((forecast->yy - forecast->y * y) / spread - slope * slope, 0);
    slope = fmax(slope - sqrt(unexplained / (double)(forecast->steps - FEWEST_TIMED_STEPS)), 0);
    double left = (double)(total - forecast->done), middle = (double)total - left / 2;
    return left * (y + slope * (middle - x));
}
