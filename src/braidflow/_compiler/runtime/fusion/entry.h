// How Python calls the kernels of a library. See native.py.
#pragma once

#include <torch/csrc/inductor/cpp_wrapper/cpu.h>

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

struct View {
  char* data;
  int64_t ndim, *sizes, *strides;
  int32_t dtype;

  explicit View(AtenTensorHandle tensor) {
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_data_ptr(tensor, reinterpret_cast<void**>(&data)));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &ndim));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &dtype));
  }

  char* end() const {
    int64_t reach = 1;
    for (int64_t axis = 0; axis < ndim; ++axis) {
      if (sizes[axis] == 0) return data;
      reach += (sizes[axis] - 1) * strides[axis];
    }
    return data + reach * aoti_torch_dtype_element_size(dtype);
  }
};

static PyObject* failure(const std::exception& error) {
  if (!PyErr_Occurred()) PyErr_SetString(PyExc_RuntimeError, error.what());
  return nullptr;
}

// Takes a list of tensors, and a tuple of the positions of those that will be written. Returns
// their dtypes, sizes and strides as bytes, or None if a written one overlaps another.
static PyObject* layouts(PyObject*, PyObject* args) try {
  PyObject *tensors, *written;
  if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &tensors, &PyTuple_Type, &written)) {
    return nullptr;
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

[[gnu::noinline]] static PyObject* run(Kernel kernel, size_t count, PyObject* tensors) try {
  std::vector<AtenTensorHandle> operands(PyList_Size(tensors)), results(count);
  for (size_t position = 0; position < operands.size(); ++position) {
    operands[position] = tensor_at(tensors, position);
  }
  for (auto& operand : operands) {
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_new_tensor_handle(operand, &operand));
  }
  kernel(operands.data(), results.data());
  if (PyErr_Occurred()) return nullptr;
  PyObject* list = PyList_New(count);
  for (size_t position = 0; position < count; ++position) {
    RAIIAtenTensorHandle result(results[position]);
    auto* tensor = reinterpret_cast<at::TensorBase*>(result.get());
    PyList_SET_ITEM(list, position, THPVariable_Wrap(*tensor));
  }
  return list;
} catch (const std::exception& error) {
  return failure(error);
}

// Returns two Python functions: the kernel, and `layouts`.
template <Kernel kernel, size_t results>
PyObject* functions(PyTypeObject* type, Py_ssize_t offset) {
  tensor_type = type, tensor_offset = offset;
  auto call = [](PyObject*, PyObject* tensors) { return run(kernel, results, tensors); };
  static PyMethodDef both[] = {{"kernel", call, METH_O}, {"layouts", layouts, METH_VARARGS}};
  return Py_BuildValue("NN", PyCFunction_New(both, nullptr), PyCFunction_New(both + 1, nullptr));
}

}  // namespace braidflow
