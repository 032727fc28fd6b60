// Recording, submitting and the timeline.
#include "arrays.hpp"
#include "functions.hpp"
#include "runtime/device.hpp"
#include "runtime/queue/command_list.hpp"
#include "runtime/queue/recording.hpp"
#include "runtime/timeline.hpp"

namespace bitlathe::python {
namespace {

constexpr const char* commands_name = "bitlathe.Commands";
constexpr const char* event_name = "bitlathe.Event";

double real_of(std::string_view name, PyObject* object) {
  const double number = PyFloat_AsDouble(object);
  if (PyErr_Occurred() == nullptr) return number;
  PyErr_Clear();
  throw type_error("{} must be a number, not {}", name, quote(object));
}

// The list gets each array that a call borrows, until the recording ends.
Reference begin_recording(Arguments in) {
  const std::string name = string_of("the device", in[0]);
  Device& device = *without_lock([&] { return &device_named(name); });
  queue::begin_recording(device);
  keep_borrowed_in(in[1]);
  return steal(PyUnicode_FromString(device.facts.name.c_str()));
}

Reference end_recording(Arguments in) {
  keep_borrowed_in(nullptr);
  if (!truth_of(in[0])) return queue::drop_recording(), none();
  const Commands commands(without_lock(queue::end_recording));
  return steal(Py_BuildValue("On", capsule(commands, commands_name).get(), static_cast<Py_ssize_t>(commands.size())));
}

Reference is_recording(Arguments /*none*/) { return steal(PyBool_FromLong(queue::is_recording() ? 1 : 0)); }

Reference is_recorded_result(Arguments in) {
  return steal(PyBool_FromLong(queue::is_recorded_result(unkept_view_of("a tensor", in[0])) ? 1 : 0));
}

Reference submit(Arguments in) {
  const Commands& commands = inside<Commands>(in[0], commands_name);
  SubmitOptions options{.priority = priority_of(in[1]), .stream = stream_of(in[5])};
  if (in[2] != Py_None) options.deadline_ms = real_of("deadline_ms", in[2]);
  for (PyObject* event : items_of(in[3])) options.after.push_back(inside<Event>(event, event_name));
  for (PyObject* binding : items_of(in[4])) {
    const std::vector<PyObject*> parts = items_of(binding);
    options.bind.push_back({view_of("a recorded array", parts.at(0)), view_of("its replacement", parts.at(1))});
    if (!truth_of(parts.at(2)) && commands.list().writes(options.bind.back().recorded))
      throw value_error("the replacement in binding {} is read-only, but the list writes it", options.bind.size());
  }
  return capsule(without_lock([&] { return commands.submit(options); }), event_name);
}

Reference wait_for(Arguments in) {
  const Event& event = inside<Event>(in[0], event_name);
  const double seconds = real_of("timeout", in[1]);
  return steal(PyBool_FromLong(without_lock([&] { return event.wait_for(seconds); }, signal_has_raised) ? 1 : 0));
}

Reference describe_event(Arguments in) {
  const Event& event = inside<Event>(in[0], event_name);
  const bool done = event.done();
  return steal(Py_BuildValue("OdO", done ? Py_True : Py_False, event.elapsed_ms(),
                             event.missed_deadline() ? Py_True : Py_False));
}

Reference start_timeline(Arguments in) { return timeline::start(path_of(in[0])), none(); }
Reference finish_timeline(Arguments /*none*/) { return without_lock(timeline::finish), none(); }

}  // namespace

std::vector<PyMethodDef> queue_functions() {
  return {method<begin_recording, 2>("begin_recording"),
          method<end_recording, 1>("end_recording"),
          method<is_recording, 0>("is_recording"),
          method<is_recorded_result, 1>("is_recorded_result"),
          method<submit, 6>("submit"),
          method<wait_for, 2>("wait_for"),
          method<describe_event, 1>("describe_event"),
          method<start_timeline, 1>("start_timeline"),
          method<finish_timeline, 0>("finish_timeline"),
          {}};
}

}  // namespace bitlathe::python
