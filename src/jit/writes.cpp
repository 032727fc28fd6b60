#include "jit/writes.hpp"

#include "base/support/error.hpp"
#include "base/types/dtype.hpp"

namespace bitlathe {
namespace {

using Takes = lang::Signature::Kind;

// Dtypes for the `T.any` tensors: first the same for all, then mixtures of the usual ones.
Candidates dtype_guesses(const lang::Signature& signature) {
  constexpr std::size_t most_mixtures = 256;
  const std::vector<lang::Constant> usual{DType::float32, DType::float16, DType::int32, DType::int8};
  Candidates alike(dtype_count);
  Candidates mixed{{}};
  for (const auto& [name, kind] : signature.parameters) {
    if (kind != Takes::any_tensor) continue;
    for (int i = 0; i < dtype_count; ++i) alike[i][name + ".dtype"] = static_cast<DType>(i);
    mixed = product(mixed, name + ".dtype", mixed.size() < most_mixtures ? usual : std::vector{usual[0]});
  }
  alike.insert(alike.begin(), mixed[0]);
  alike.insert(alike.end(), mixed.begin(), mixed.end());
  return overridden(alike, {});
}

class Survey {
 public:
  explicit Survey(const UserKernel& kernel) : kernel_(&kernel) {}

  void add_target(const Target& target, const Candidates& candidates) {
    const lang::Signature& signature = kernel_->signature(target);
    for (const lang::Constants& dtypes : dtype_guesses(signature)) {
      std::optional<lang::Constants> good;
      for (const lang::Constants& candidate : overridden(candidates, dtypes)) {
        if (add(candidate, target)) good = candidate;
      }
      if (!good) continue;
      for (const auto& [name, kind] : signature.parameters) {
        if (kind == Takes::scalar) continue;
        lang::Constants without = *good;
        without.erase(name + ".dtype");
        without[name] = {};
        add(without, target);
      }
      return;
    }
  }

  [[nodiscard]] const std::vector<ir::Parameter>& parameters() const {
    if (!parameters_) throw Error(*first_failure_);
    return *parameters_;
  }

 private:
  bool add(const lang::Constants& constants, const Target& target) {
    try {
      const ir::Kernel lowered = Request{"", kernel_->name, constants, kernel_->program}.lowered(target);
      if (!parameters_) parameters_ = lowered.parameters;
      for (std::size_t i = 0; i < parameters_->size(); ++i) (*parameters_)[i].written |= lowered.parameters[i].written;
      return true;
    } catch (const Error& error) {
      if (!first_failure_) first_failure_ = error;
      return false;
    }
  }

  const UserKernel* kernel_;
  std::optional<std::vector<ir::Parameter>> parameters_;
  std::optional<Error> first_failure_;
};

}  // namespace

std::vector<ir::Parameter> parameters_of_any_call(const UserKernel& kernel, const Candidates& candidates) {
  Survey survey(kernel);
  survey.add_target(device_named("cpu").facts.target, candidates);
  survey.add_target(target_named("cuda:sm_90"), candidates);
  return survey.parameters();
}

}  // namespace bitlathe
