#include "ops/gpu_plan.hpp"
namespace bitlathe {
double estimated_time(const GpuPlan& plan, const GpuProblem&) { return plan.split; }
}
