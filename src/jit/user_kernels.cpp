#include "jit/user_kernels.hpp"

#include <algorithm>

#include "base/support/error.hpp"
#include "base/types/array_view.hpp"
#include "jit/weight_parameters.hpp"
#include "ops/dispatches.hpp"
#include "runtime/bundle/registry.hpp"

namespace bitlathe {
namespace {

// A bundle has a kernel for arrays that are all aligned, and one that counts on nothing.
const Executable& aligned_or_not(const Request& request, const lang::Signature& signature, Device& device) try {
  return device.executable(request);
} catch (const Error& error) {
  const Request other = unaligned(request, signature);
  if (error.kind() != ErrorKind::system || bundle::offers(device.facts, other).empty()) throw;
  return device.executable(other);
}

// Nothing is known of a user's kernel but its arrays.
void record_kernel(const Executable& executable, const Call& call, Device& device) {
  const std::vector<Argument>& arguments = call.arguments;
  static_cast<void>(executable.bind(arguments));  // a fault is reported where the call stands
  queue::Dispatch dispatch{executable.kernel().name};
  std::vector<std::size_t> places;
  double bytes = 0;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const ArrayView* array = arguments[i].array();
    if (array == nullptr) continue;
    dispatch.add(*array, executable.kernel().parameters[i].written);
    places.push_back(i);
    bytes += static_cast<double>(bytes_of(*array));
  }
  dispatch.seconds = rough_seconds(device, bytes, 0);
  dispatch.prepare = [&executable, places, call](std::span<const ArrayView> arrays) -> Work {
    std::vector<Argument> moved = call.arguments;
    for (std::size_t i = 0; i < places.size(); ++i) moved[places[i]] = arrays[i];
    return [&executable, launch = executable.bind(std::move(moved))](Stream stream) mutable {
      if (launch) executable.start(*launch, stream);
    };
  };
  queue::record(device, std::move(dispatch));
}

}  // namespace

Request unaligned(Request request, const lang::Signature& signature) {
  for (const auto& [parameter, kind] : signature.parameters) {
    if (kind != lang::Signature::Kind::scalar && !request.constants.contains(parameter))
      request.constants[parameter + ".aligned"] = false;
  }
  return request;
}

void Call::add(const std::string& parameter, const Weight& weight) {
  std::ranges::move(weight_fields(parameter, weight.packed()), std::back_inserter(arguments));
  weights.emplace(parameter, weight);
}

std::string Call::place() const {
  if (!weights.empty()) return weights.begin()->second.device();
  const auto first = std::ranges::find_if(arguments, &Argument::array);
  return first != arguments.end() ? first->array()->device : "cpu";
}

const lang::Signature& UserKernel::signature(const Target& target) const {
  if (const auto lock = lock_registries(); signature_) return *signature_;
  lang::Signature found = lang::signature_of(program, name, target);
  const auto lock = lock_registries();
  return signature_ ? *signature_ : signature_.emplace(std::move(found));
}

std::string UserKernel::weight_at(std::size_t position) const {
  const lang::Signature& takes = signature(device_named("cpu").facts.target);
  if (!takes.weights.contains(position)) throw type_error("{} takes no T.Weight where one is given", takes.name);
  return takes.weights.at(position);
}

Request UserKernel::request(const Call& call, const Target& target) const {
  using Kind = lang::Signature::Kind;
  const std::vector<Argument>& arguments = call.arguments;
  lang::Constants constants = call.constants;
  for (const auto& [parameter, weight] : call.weights)
    constants.merge(weight_constants(parameter, weight.packed(), target));
  const lang::Signature& takes = signature(target);
  if (arguments.size() != takes.parameters.size()) {
    throw type_error("{} takes {} arguments ({}), not {}", takes.name, takes.parameters.size(),
                     join(takes.parameters, ", ", [](const auto& parameter) { return parameter.name; }),
                     arguments.size());
  }
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const auto& [parameter, kind] = takes.parameters[i];
    if (kind == Kind::scalar) continue;
    if (const ArrayView* array = arguments[i].array()) {
      if (kind == Kind::any_tensor) constants[parameter + ".dtype"] = array->dtype;
      if (target.family != Family::cpu && !has_aligned_rows(*array)) constants[parameter + ".aligned"] = false;
    } else if (std::holds_alternative<std::monostate>(arguments[i].value)) {
      constants[parameter] = {};
    } else {
      throw type_error("{} must be an array", parameter);
    }
  }
  return {"", name, std::move(constants), program};
}

const Executable& UserKernel::executable(const Call& call, Device& device) const {
  for (const auto& [parameter, weight] : call.weights) {
    if (weight.packed().device != &device)
      throw value_error("{} is packed for {}, but the kernel is to run on {}", parameter, weight.device(),
                        device.facts.name);
  }
  const Request wanted = request(call, device.facts.target);
  const std::pair<const Device*, std::string> key(&device, lang::to_string(wanted.constants));
  if (const auto lock = lock_registries(); executables_.contains(key)) return *executables_[key];
  const Executable& loaded = aligned_or_not(wanted, signature(device.facts.target), device);
  const auto lock = lock_registries();
  return *(executables_[key] = &loaded);
}

void UserKernel::run(const Call& call, Device& device) const {
  const Executable& loaded = executable(call, device);
  for (const ir::Parameter& parameter : loaded.kernel().parameters) {
    if (parameter.written && std::ranges::count(call.read_only, parameter.name) > 0)
      throw value_error("{} is read-only, but {} writes it", parameter.name, loaded.kernel().name);
  }
  for (const auto& [parameter, weight] : call.weights) device.keep_for_capture(weight.packed().memory, call.stream);
  queue::is_recording() ? record_kernel(loaded, call, device) : loaded.run(call.arguments, call.stream);
}

}  // namespace bitlathe
