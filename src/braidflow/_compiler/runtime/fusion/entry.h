// How Python calls the kernels of a library. See native.py.
#pragma once

#include "scratch.h"
#include "swap.h"
#include "view.h"
#include "watch.h"

// PyTorch's own header for this takes seconds to compile.
namespace at {
class TensorBase;
}
PyObject* THPVariable_Wrap(const at::TensorBase&);

namespace braidflow {

static PyTypeObject* tensor_type;
static Py_ssize_t tensor_offset;  // Where a Python tensor keeps its C++ one.

// The handle is borrowed from the item.
static AtenTensorHandle tensor_at(PyObject* list, Py_ssize_t position) {
  PyObject* item = PyList_GetItem(list, position);
  if (item == nullptr || !PyObject_TypeCheck(item, tensor_type)) {
    throw std::runtime_error("an operand of a fused kernel is no tensor");
  }
  return reinterpret_cast<AtenTensorHandle>(reinterpret_cast<char*>(item) + tensor_offset);
}

static PyObject* failure(const std::exception& error) {
  if (!PyErr_Occurred()) PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

// Takes a position in the list, a number of classes, and the label that is ignored.
static bool are_labels(PyObject* tensors, PyObject* rule) {
  auto number = [rule](int at) { return PyLong_AsLongLong(PyTuple_GetItem(rule, at)); };
  View view(tensor_at(tensors, number(0)));
  int64_t classes = number(1), ignored = number(2);
  if (view.ndim != 1 || view.dtype != aoti_torch_dtype_int64()) return false;
  for (int64_t at = 0; at < view.sizes[0]; ++at) {
    int64_t label = reinterpret_cast<int64_t*>(view.data)[at * view.strides[0]];
    if ((label < 0 || label >= classes) && label != ignored) return false;
  }
  return true;
}

// Takes a list of tensors, a tuple of the positions of those that will be written, and one of rules
// for labels. Returns their dtypes, sizes and strides as bytes, or None if a written one overlaps
// another or a label is wrong.
static PyObject* layouts(PyObject*, PyObject* args) try {
  PyObject *tensors, *written, *labels = nullptr;
  PyTypeObject* tuple = &PyTuple_Type;
  if (!PyArg_ParseTuple(args, "O!O!|O!", &PyList_Type, &tensors, tuple, &written, tuple, &labels)) {
    return nullptr;
  }
  for (Py_ssize_t at = 0; labels && at < PyTuple_GET_SIZE(labels); ++at) {
    if (!are_labels(tensors, PyTuple_GET_ITEM(labels, at))) Py_RETURN_NONE;
  }
  std::vector<int64_t> facts;
  std::vector<std::pair<char*, char*>> spans(PyList_GET_SIZE(tensors));
  facts.reserve(8 * spans.size());
  for (size_t position = 0; position < spans.size(); ++position) {
    View view(tensor_at(tensors, position));
    spans[position] = {view.data, view.end()};
    facts.push_back(view.ndim << 32 | view.dtype);
    for (int64_t axis = 0; axis < view.ndim; ++axis) {
      facts.push_back(view.sizes[axis]);
      facts.push_back(view.strides[axis]);
    }
  }
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(written); ++at) {
    const auto& own = spans.at(PyLong_AsSize_t(PyTuple_GET_ITEM(written, at)));
    for (const auto& other : spans) {
      if (&other != &own && other.first < own.second && own.first < other.second) Py_RETURN_NONE;
    }
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<char*>(facts.data()), 8 * facts.size());
} catch (const std::exception& error) {
  return failure(error);
}

// Inductor's function owns the handles that it gets, and gives away those of its results.
using Kernel = void (*)(AtenTensorHandle* operands, AtenTensorHandle* results);

[[gnu::noinline]] static PyObject* run(Kernel kernel, size_t count, Scratch& scratch,
                                       PyObject* tensors) try {
  std::vector<AtenTensorHandle> operands(PyList_Size(tensors)), results(count);
  for (size_t position = 0; position < operands.size(); ++position) {
    operands[position] = tensor_at(tensors, position);
  }
  for (auto& operand : operands) {
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(operand, &operand));
  }
  Scratch::Use use(scratch);
  kernel(operands.data(), results.data());
  if (PyErr_Occurred()) return nullptr;
  PyObject* list = PyList_New(count);
  for (size_t position = 0; position < count; ++position) {
    RAIIAtenTensorHandle result(results[position]);
    Scratch::let_go(result);
    auto* tensor = reinterpret_cast<at::TensorBase*>(result.get());
    PyList_SET_ITEM(list, position, THPVariable_Wrap(*tensor));
  }
  return list;
} catch (const std::exception& error) {
  return failure(error);
}

// Returns the kernel as a Python function, and then the helpers that every library has.
template <Kernel kernel, size_t results>
PyObject* functions(PyTypeObject* type, Py_ssize_t offset) {
  tensor_type = type, tensor_offset = offset;
  static Scratch* scratch = new Scratch;  // Never freed: at exit, PyTorch may be gone.
  auto call = [](PyObject*, PyObject* tensors) { return run(kernel, results, *scratch, tensors); };
  static PyMethodDef all[] = {{"kernel", call, METH_O},
                              {"layouts", layouts, METH_VARARGS},
                              {"compare", compare, METH_O},
                              {"swap_and_add", swap_and_add, METH_VARARGS}};
  auto made = [](int at) { return PyCFunction_New(all + at, nullptr); };
  return Py_BuildValue("NNNN", made(0), made(1), made(2), made(3));
}

}  // namespace braidflow
