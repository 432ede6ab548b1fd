// The native form of `compare` in _base/watch.py.
#pragma once

#include <Python.h>

#include <algorithm>

namespace braidflow {

// Drops a new reference, or null, and tells whether it was that object.
static bool was(PyObject* found, PyObject* expected) {
  Py_XDECREF(found);
  return found == expected;
}

// Tells whether a view gives these items. An iterator would cost more than a short list's loop.
static bool has_items(PyObject* view, PyObject** items, Py_ssize_t count) {
  if (PyObject_Size(view) != count) return false;
  if (PyList_CheckExact(view)) return std::equal(items, items + count, PySequence_Fast_ITEMS(view));
  PyObject* iterator = PyObject_GetIter(view);
  Py_ssize_t same = 0;
  while (iterator && same < count && was(PyIter_Next(iterator), items[same])) ++same;
  Py_XDECREF(iterator);
  return iterator && same == count;
}

// An `OrderedDict` keeps an order of its own, which a single entry cannot change.
static bool has_plain_order(PyObject* view, Py_ssize_t count) {
  if (PyODict_CheckExact(view)) return count == 1;
  return PyDict_Check(view) && Py_TYPE(view)->tp_iter == PyDict_Type.tp_iter;
}

// As `has_items`, for a dict's keys and then its values, which are two views.
static bool has_entries(PyObject* dict, PyObject** items, Py_ssize_t count) {
  if (PyDict_GET_SIZE(dict) != count) return false;
  PyObject *key, *value;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &key, &value); ++items) {
    if (key != items[0] || value != items[count]) return false;
  }
  return true;
}

static bool is_unchanged(PyObject* parts) {
  auto count = [parts](int part) { return PyTuple_GET_SIZE(PyTuple_GET_ITEM(parts, part)); };
  auto entry = [parts](int part, Py_ssize_t at) {
    return PyTuple_GET_ITEM(PyTuple_GET_ITEM(parts, part), at);
  };
  enum { EMPTY, VIEWS, LENGTHS, ITEMS, GETTERS, VALUES, CALLS };
  for (Py_ssize_t at = 0; at < count(EMPTY); ++at) {
    PyObject* each = entry(EMPTY, at);
    bool is_dict = PyDict_CheckExact(each) || PyODict_CheckExact(each);
    if (is_dict ? PyDict_GET_SIZE(each) : PyObject_IsTrue(each)) return false;
  }
  PyObject** items = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(parts, ITEMS));
  for (Py_ssize_t at = 0; at < count(VIEWS);) {
    PyObject* view = entry(VIEWS, at);
    Py_ssize_t length = PyLong_AsSsize_t(entry(LENGTHS, at));
    bool is_dict = has_plain_order(view, length);
    if (!(is_dict ? has_entries : has_items)(view, items, length)) return false;
    at += 1 + is_dict, items += length * (1 + is_dict);
  }
  PyObject** call = PySequence_Fast_ITEMS(PyTuple_GET_ITEM(parts, CALLS));
  for (Py_ssize_t at = 0; at < count(VALUES); ++at) {
    Py_ssize_t arguments = PyLong_AsSsize_t(call[0]);
    PyObject* found = PyObject_Vectorcall(call[1], call + 2, arguments, nullptr);
    if (!was(found, entry(VALUES, at))) return false;
    call += 2 + arguments;
  }
  return true;
}

// Takes the `Parts` of a watch.
static PyObject* compare(PyObject*, PyObject* parts) {
  bool answer = is_unchanged(parts);
  return PyErr_Occurred() ? nullptr : PyBool_FromLong(answer);
}

}  // namespace braidflow
