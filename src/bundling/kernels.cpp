#include "bundling/kernels.hpp"

#include <mutex>

#include "base/support/text.hpp"
#include "compiler/codegen/codegen.hpp"
#include "runtime/backends/cpu/thread_pool.hpp"
#include "runtime/binary.hpp"

namespace bitlathe::bundle {

// The library has its kernels for a CPU already.
void TargetKernels::add(const Request& request) {
  if (request.module.empty() || facts.target.family != Family::cpu) requests_.try_emplace(request.key(), request);
}

void TargetKernels::add(const Kernels& kernels) {
  for (const auto& kernel : kernels) add(kernel->request);
}

PlanChooser TargetKernels::chooser() {
  return [this](const PlanQuestion& question) {
    const auto [choice, is_new] = choices_.try_emplace({question.key(facts.target), question.tokens});
    auto& [plan, spares] = choice->second;
    if (is_new) {
      std::tie(plan, spares) =
          std::pair(question.plans(facts.target, {}, false).at(0), question.spare_plans(facts.target));
      if (const auto tuned = tuned_.find(question.problem); tuned != tuned_.end()) {
        const GpuPlan led = question.plans(facts.target, tuned->second, false).at(0);
        if (led.kernel == tuned->second.kernel) plan = led;
      }
    }
    for (const GpuPlan& spare : spares) {
      for (const Request& request : question.requests(spare)) add(request);
    }
    return plan;
  };
}

void TargetKernels::add_to(Draft& draft, const std::function<void(std::size_t, std::size_t)>& progress) {
  const Target& target = facts.target;
  const std::vector<std::pair<std::string, Request>> jobs(requests_.begin(), requests_.end());
  std::size_t done = 0;
  std::mutex mutex;
  cpu::parallel_for(std::ssize(jobs), [&](std::int64_t i) {
    const auto& [key, request] = jobs[i];
    const ir::Kernel kernel = request.lowered(target);
    const std::string source = codegen::source(kernel, target);
    const bool is_library = !request.module.empty();
    const std::string name = is_library ? text("{}.{}", request.module, kernel.name) : kernel.name;
    for (const bool is_portable : {false, true}) {
      if (is_portable ? !has_portable_form(target) : target.has("spirv")) continue;
      std::string code = is_portable ? portable_form_of(source, target) : binary_of(source, target).code;
      const std::scoped_lock lock(mutex);
      draft.add_kernel({target.name, is_portable, name, is_library ? digest(key) : "", digest(source), ""},
                       std::move(code));
    }
    const std::scoped_lock lock(mutex);
    progress(++done, jobs.size());
  });
  for (const auto& [key, plans] : choices_) draft.contents.choices.emplace(key.first, to_string(plans.first));
}

}  // namespace bitlathe::bundle
