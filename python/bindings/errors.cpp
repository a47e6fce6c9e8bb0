// `troupe.Error`, and Python's own exceptions on their way back out.
#include "bindings.hpp"

namespace troupe::python {
namespace {

nb::handle& error_type() {
  static nb::handle type;
  return type;
}

void translate(const std::exception_ptr& thrown, void* /*unused*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const PythonException& exception) {
    exception.restore();
  } catch (const Error& error) {
    PyErr_SetObject(error_type().ptr(), to_exception(error).ptr());
  }
}

}  // namespace

// The text may quote a file's name or its bytes.
nb::object to_exception(const Error& error) {
  nb::object exception =
      error_type()(nb::bytes(error.what()).attr("decode")("utf-8", "backslashreplace"));
  exception.attr("code") = error.code();
  return exception;
}

void bind_errors(nb::module_& module) {
  using enum ErrorCode;
  nb::enum_<ErrorCode>(module, "ErrorCode", "What kind of thing has gone wrong.")
      .value("invalid_argument", invalid_argument)
      .value("unavailable", unavailable)
      .value("stopped", stopped)
      .value("wrong_thread", wrong_thread)
      .value("out_of_memory", out_of_memory)
      .value("bad_index", bad_index)
      .value("user_function", user_function)
      .value("device", device)
      .value("peer", peer)
      .value("timeout", timeout)
      .value("overloaded", overloaded)
      .value("cancelled", cancelled)
      .value("file", file);
  error_type() = PyErr_NewExceptionWithDoc(
      "troupe._core.Error",
      "Its text starts with the op that went wrong first. `code` is an ErrorCode.",
      PyExc_RuntimeError, nullptr);
  error_type().attr("code") = user_function;
  module.attr("Error") = error_type();
  nb::register_exception_translator(translate);
}

}  // namespace troupe::python
