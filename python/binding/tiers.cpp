// Loading, within limits and from remote storage too, and a weight's tier.
#include "functions.hpp"
#include "weights/loading.hpp"

namespace bitlathe::python {
namespace {

// Any thread may call it or drop it. The method returns a string for a failure that may pass.
class Callback {
 public:
  explicit Callback(PyObject* object) : object_(Py_NewRef(object), drop_later) {}

  template <typename Convert, typename... Values>
  auto operator()(const Convert& convert, const char* method, const char* format, Values... values) const {
    const WithLock with_lock;
    const Reference result(PyObject_CallMethod(object_.get(), method, format, values...));
    if (!result && is_main_thread()) throw Cancelled();  // Python's error goes to the caller, as KeyboardInterrupt must
    PyErr_Clear();
    if (!result) throw system_error("Python could not start the read");
    if (PyUnicode_Check(result.get()) != 0) throw system_error("{}", string_of("the failure", result.get()));
    return convert(result.get());
  }

 private:
  static void drop_later(PyObject* object) {
    const auto drop = [](void* pending) { return Py_DecRef(static_cast<PyObject*>(pending)), 0; };
    if (Py_IsInitialized() != 0) Py_AddPendingCall(drop, object);
  }

  std::shared_ptr<PyObject> object_;
};

std::optional<checkpoints::RemoteFile> remote_file_of(PyObject* found) {
  if (found == Py_None) return std::nullopt;
  return checkpoints::RemoteFile{integer_of("a size", items_of(found).at(0)),
                                 string_of("a version", items_of(found).at(1))};
}

std::string letters_of(PyObject* bytes) {
  return {PyBytes_AsString(bytes), static_cast<std::size_t>(PyBytes_Size(bytes))};
}

// With a remote, the path is an empty folder, followed by the name of a file there or by nothing.
Reference load(Arguments in) {
  std::string config;
  LoadRequest request{
      path_of(in[0]),
      {optional_size("memory_limit", in[2]), optional_size("host_limit", in[3]), optional_size("disk_limit", in[4])},
      checkpoints::Audit(patterns_of(in[7])),
      {},
      truth_of(in[6]) ? &config : nullptr};
  const std::string device = string_of("the device", in[1]);
  const std::optional<checkpoints::Remote> remote = in[5] == Py_None ? std::nullopt : std::optional(remote_of(in[5]));
  const Tensors tensors = without_lock(
      [&] {
        Device& destination = device_named(device);
        if (remote)
          request.mirror =
              std::make_shared<checkpoints::Mirror>(*remote, request.path.filename(), request.path.parent_path());
        return load(request, destination);
      },
      signal_has_raised);
  return steal(Py_BuildValue("sO", config.c_str(), tensors_tuple(tensors).get()));
}

Reference tier_of(Arguments in) {
  const Weight& weight = weight_of(in[0]);
  return steal(PyUnicode_FromString(name_of(without_lock([&] { return weight.tier(); }))));
}

Reference pin(Arguments in) {
  const Weight& weight = weight_of(in[0]);
  const bool is_pinned = truth_of(in[1]);
  without_lock([&] { weight.pin(is_pinned); });
  return none();
}

Reference set_priority(Arguments in) {
  const Weight& weight = weight_of(in[0]);
  const int priority = priority_of(in[1]);
  without_lock([&] { weight.set_priority(priority); });
  return none();
}

Reference tier_counters(Arguments in) {
  const Weight& weight = weight_of(in[0]);
  const TierCounters counters = without_lock([&] { return weight.tier_counters(); });
  return tuple_of(counters, [&](const TierCounter& one) {
    using Long = long long;
    return Py_BuildValue("s{sLsLsLsL}", name_of(static_cast<Tier>(&one - counters.data())), "weights",
                         Long{one.weights}, "bytes", Long{one.bytes}, "reads", Long{one.reads}, "bytes_read",
                         Long{one.bytes_read});
  });
}

}  // namespace

checkpoints::Remote remote_of(PyObject* object) {
  const Callback call(object);
  return {string_of("the URL", steal(PyObject_GetAttrString(object, "url")).get()),
          [call](const std::string& name) { return call(remote_file_of, "find", "s", name.c_str()); },
          [call](const std::string& name, long long start, long long size) {
            return call(letters_of, "read", "sLL", name.c_str(), start, size);
          }};
}

std::vector<PyMethodDef> tier_functions() {
  return {method<load, 8>("load"),
          method<tier_of, 1>("tier_of"),
          method<pin, 2>("pin"),
          method<set_priority, 2>("set_priority"),
          method<tier_counters, 1>("tier_counters"),
          {}};
}

}  // namespace bitlathe::python
