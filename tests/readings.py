def reading(reader, name):
    """A metric's value, summed over its attributes."""
    scopes = (
        scope for resource in reader.get_metrics_data().resource_metrics for scope in resource.scope_metrics
    )
    metrics = (metric for scope in scopes for metric in scope.metrics if metric.name == name)
    return sum(point.value for metric in metrics for point in metric.data.data_points)
