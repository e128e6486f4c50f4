#include "engine/prefill_eta.h"

#include <math.h>

enum { FEWEST_TIMED_STEPS = 3 };

void eta_note(struct eta *eta, size_t done, double time)
{
    /* The first step only starts the clock: it fills the pipeline, and touches memory for the first time. */
    if (eta->steps++ > 0) {
        double tokens = (double)(done - eta->done), x = (double)done - tokens / 2,
               y = (time - eta->time) / tokens;
        eta->tokens += tokens;
        eta->x += tokens * x;
        eta->y += tokens * y;
        eta->xx += tokens * x * x;
        eta->xy += tokens * x * y;
        eta->yy += tokens * y * y;
    }
    eta->done = done;
    eta->time = time;
}

double eta_seconds(const struct eta *eta, size_t total)
{
    if (eta->done == total)
        return 0;
    if (eta->steps <= FEWEST_TIMED_STEPS)
        return -1;
    double x = eta->x / eta->tokens, y = eta->y / eta->tokens;
    double spread = eta->xx - eta->x * x, slope = (eta->xy - eta->x * y) / spread;
    /* Jitter in a few early steps, carried over a long prompt, would be hours. So the slope counts only as
     * far as it exceeds its standard error. */
    double unexplained = fmax((eta->yy - eta->y * y) / spread - slope * slope, 0);
    slope = fmax(slope - sqrt(unexplained / (double)(eta->steps - FEWEST_TIMED_STEPS)), 0);
    double left = (double)(total - eta->done), middle = (double)total - left / 2;
    return left * (y + slope * (middle - x));
}
